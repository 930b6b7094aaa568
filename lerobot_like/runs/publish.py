"""--policy.push_to_hub: the last policy goes to the Hugging Face hub, with a model card."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lerobot_like.errors import InputError, RunError, first_line
from lerobot_like.policies import PolicyConfig
from lerobot_like.policies.language.config import LanguagePolicyConfig
from lerobot_like.policies.locate import POLICY_FOLDER
from lerobot_like.utils import hub
from lerobot_like.utils.console import log


def create_repository(policy: PolicyConfig) -> None:
    """Call it before training, so that a missing permission does not show only after days."""
    from huggingface_hub import HfApi

    def create() -> None:
        HfApi().create_repo(repo_id, private=policy.private, exist_ok=True)
        HfApi().auth_check(repo_id, write=True)  # For a repository that exists, `create_repo` accepts any token.

    repo_id = str(policy.repo_id)
    try:
        hub.request(create, repo_id)
    except RunError:
        raise
    except Exception as error:  # The client raises many kinds, which differ between its versions.
        raise InputError(
            f"the hub does not let you write to {policy.repo_id}: {first_line(error)}. Run `hf auth login` with a "
            "token that has write access, or drop --policy.push_to_hub."
        ) from error


def upload(policy: PolicyConfig, checkpoint: Path, card: str) -> None:
    from huggingface_hub import CommitOperationAdd, HfApi

    def commit() -> None:
        additions = [CommitOperationAdd(path.name, path) for path in sorted(folder.iterdir())]
        additions.append(CommitOperationAdd("README.md", card.encode()))
        HfApi().create_commit(repo_id, additions, commit_message=f"Policy after {int(checkpoint.name)} steps")

    repo_id, folder = str(policy.repo_id), checkpoint / POLICY_FOLDER
    try:
        hub.request(commit, repo_id, "uploading")
    except Exception as error:
        raise RunError(
            f"the policy is safe in {folder}, but its upload to {repo_id} failed: {first_line(error)}. To try again, "
            "run the same command with --resume=auto."
        ) from error
    log.info(f"uploaded the policy to {repo_id}")


def model_card(
    policy: PolicyConfig, steps: int, batch_size: int, datasets: Sequence[str], evaluation: dict[str, Any] | None
) -> str:
    """`evaluation` is the content of the last step's eval_info.json, if there is one."""
    from huggingface_hub import ModelCard, ModelCardData

    policy_type = policy.get_choice_name(type(policy))
    metadata = ModelCardData(
        library_name="lerobot_like",
        pipeline_tag="robotics",
        tags=["robotics", policy_type, *(policy.tags or [])],
        license=policy.license,
        datasets=list(filter(hub.is_repo_id, datasets)) or None,
    )
    card = ModelCard.from_template(
        metadata,
        template_path=str(Path(__file__).with_name("model_card.md.jinja")),
        repo_id=policy.repo_id,
        policy_type=policy_type,
        steps=steps,
        batch_size=batch_size,
        evaluation=evaluation,
        tasks=policy.language.tasks if isinstance(policy, LanguagePolicyConfig) and policy.language else [],
        shapes=policy.raw_shapes() | {key: feature.shape for key, feature in policy.output_features.items()},
    )
    return f"{card}\n"
