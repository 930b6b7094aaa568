"""--policy.push_to_hub: the last policy goes to the Hugging Face hub, with a model card."""

import json

import yaml

from lerobot_like import console, hub
from lerobot_like.errors import InputError, RunError, first_line
from lerobot_like.policies.locate import POLICY_FOLDER
from lerobot_like.settings import to_dict
from lerobot_like.training.config import TrainConfig
from lerobot_like.training.run_folder import RunFolder


def open_repository(config: TrainConfig) -> None:
    """Before training, so that a missing permission does not show only after days."""
    from huggingface_hub import HfApi

    try:
        with hub.transferring():
            HfApi().create_repo(str(config.policy.repo_id), private=config.policy.private, exist_ok=True)
    except Exception as error:  # The client raises many kinds, which differ between its versions.
        raise InputError(
            f"the hub does not let you write to {config.policy.repo_id}: {first_line(error)}. Run `hf auth login`, or "
            "drop --policy.push_to_hub."
        ) from error


def publish(config: TrainConfig, run: RunFolder) -> None:
    from huggingface_hub import CommitOperationAdd, HfApi

    repo, folder = str(config.policy.repo_id), run.checkpoint(config.steps) / POLICY_FOLDER
    try:
        with hub.transferring("uploading"):
            additions = [CommitOperationAdd(path.name, path) for path in sorted(folder.iterdir())]
            additions.append(CommitOperationAdd("README.md", model_card(config, run).encode()))
            HfApi().create_commit(repo, additions, commit_message=f"Policy after {config.steps} steps")
    except Exception as error:
        raise RunError(
            f"the policy is safe in {folder}, but its upload to {repo} failed: {first_line(error)}. To try again, run "
            "the same command with --resume=auto."
        ) from error
    console.say(f"uploaded the policy to {repo}")


def model_card(config: TrainConfig, run: RunFolder) -> str:
    policy, kind, named = config.policy, to_dict(config.policy)["type"], config.dataset.repo_id or []
    about = {
        "library_name": "lerobot_like",
        "pipeline_tag": "robotics",
        "tags": list(dict.fromkeys(["robotics", kind, *(policy.tags or [])])),
        "license": policy.license,
        "datasets": list(filter(hub.is_repo_id, [named] if isinstance(named, str) else named)),
    }
    lines = ["---", yaml.safe_dump({name: value for name, value in about.items() if value}).strip(), "---", ""]
    lines += [f"# {policy.repo_id}", ""]
    lines += [f"A robot policy of type `{kind}`, trained for {config.steps} steps with batches of {config.batch_size}."]
    if config.env and (score := run.read_evaluations().get(config.steps)):
        overall, (low, high) = score["overall"], score["overall"]["pc_success_ci95"]
        episodes = f"{overall['n_episodes']} episodes of {config.env.task}"
        lines.append(f"In {episodes}, its mean return was {overall['avg_sum_reward']:.1f}.")
        if any(episode["has_goal"] for episode in score["per_episode"]):
            lines.append(f"It succeeded in {overall['pc_success']:.0f}% (95% interval {low:.0f} to {high:.0f}).")
    lines += ["", "It takes and gives these, in raw units:", "", "```"]
    lines += [f"{json.dumps(policy.raw_key(key))}: {list(feature.shape)}" for key, feature in policy.features.items()]
    lines += [
        "```",
        "",
        "```python",
        "from lerobot_like import load_policy",
        "",
        f'policy = load_policy("{policy.repo_id}")',
        "```",
        "",
    ]
    lines += [
        f"For LeRobot, run `lerobot-like export --policy.path={policy.repo_id}`. `train_config.json` has the recipe."
    ]
    return "\n".join(lines) + "\n"
