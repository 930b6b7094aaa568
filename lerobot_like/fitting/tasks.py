"""Teaching a policy its dataset's sentences. Only the main rank downloads and encodes, so all have the same bits."""

import dataclasses
from collections import defaultdict

import numpy as np

from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.datasets.dataset import Dataset, no_sentence_error
from lerobot_like.datasets.mirror import mirrored_sentence, parse_word_swaps
from lerobot_like.datasets.stream import Stream
from lerobot_like.datasets.tasks import TaskTable
from lerobot_like.errors import InputError
from lerobot_like.features import TASK
from lerobot_like.fitting.transfer import saved_config
from lerobot_like.policies import PolicyConfig
from lerobot_like.policies.language import encoder
from lerobot_like.policies.language.conditioning import TaskConditioning
from lerobot_like.policies.language.config import Language, LanguagePolicyConfig
from lerobot_like.policies.language.encoder_files import EXAMPLE
from lerobot_like.policies.language.known_tasks import Reading
from lerobot_like.policies.language.whitening import Whitening
from lerobot_like.policies.policy import Policy
from lerobot_like.utils.console import log
from lerobot_like.utils.sentences import checked, listed, tidied
from lerobot_like.utils.text import plural

_N_EXAMPLES = 3


def with_pinned_encoder(policy: PolicyConfig, devices: DeviceEnv) -> PolicyConfig:
    """Return a new run's policy with its encoder's revision. A fine-tune keeps the one that it has, and its tasks."""
    if not isinstance(policy, LanguagePolicyConfig):
        return policy
    if (name := policy.language_encoder) is None:
        if policy.snap_to_known_task is not None and not policy.path:
            raise InputError("--policy.snap_to_known_task needs --policy.language_encoder. Set that, or drop it.")
        return dataclasses.replace(policy, language=None)
    saved = saved_config(policy) if policy.path else None
    inherited = saved.language if isinstance(saved, LanguagePolicyConfig) else None
    if inherited and inherited.name == name:
        return dataclasses.replace(policy, language=inherited)
    language = devices.on_main(lambda: encoder.pin_encoder(name))
    if inherited and inherited.digest == language.digest:
        language = dataclasses.replace(language, tasks=inherited.tasks)
    return dataclasses.replace(policy, language=language)


def teach_tasks(
    policy: Policy, dataset: Dataset | Stream, held_out: Dataset | None, is_resumed: bool, devices: DeviceEnv
) -> PolicyConfig:
    """Add the dataset's sentences to the policy, and their embeddings to the dataset. Return the policy's config."""
    if (conditioning := policy.task_conditioning) is None:
        _warn_if_several_tasks(policy.config, dataset)
        return policy.config
    assert isinstance(policy.config, LanguagePolicyConfig)
    sentences = _sentences(dataset)
    known = set(conditioning.known.sentences)
    if new := [
        sentence
        for sentence in _with_mirrored(list(sentences.values()), dataset.source.config.mirror)
        if sentence not in known
    ]:
        if is_resumed:
            raise InputError(
                f"the dataset in {dataset.source.name} is not the one that this run was trained on: it has the new "
                f"{'task' if len(new) == 1 else 'tasks'} {listed(new, _N_EXAMPLES)}. Give that one with "
                "--dataset.root, or start a new run from these weights with --policy.path."
            )
        language = dataclasses.replace(conditioning.known.language, tasks=[*known, *new])  # It checks their number.
        embeddings, whitening = devices.on_main(lambda: _encode(new, conditioning, language))
        policy.config = dataclasses.replace(policy.config, language=conditioning.add_tasks(new, embeddings, whitening))
        _warn_if_alike(conditioning.known.sentences, conditioning.known.embeddings)
    _announce(conditioning.known.language, new if known else [])

    if held_out:
        sentences |= _sentences(held_out)
    readings = devices.on_main(lambda: conditioning.known.read_all(list(sentences.values())))
    _announce_held_out(readings)
    embeddings = np.stack([reading.embedding for reading in readings])
    dataset.source.task_table = TaskTable(sentences, embeddings, conditioning.known.sentences)
    return policy.config


def _encode(new: list[str], conditioning: TaskConditioning, language: Language) -> tuple[np.ndarray, Whitening]:
    embeddings = encoder.embed(new, language)
    return embeddings, conditioning.whitening_with(embeddings)


def _sentences(dataset: Dataset | Stream) -> dict[int, str]:
    """Return the sentence of each task index that the frames have. A long stream may have any that it declares."""
    texts, first_episodes = dataset.source.tasks, dataset.first_episodes_of_tasks()
    for index, episode in first_episodes.items():
        if not tidied(texts.get(index, "")):
            raise no_sentence_error(dataset.source, episode)
    is_sampled = isinstance(dataset, Stream) and dataset.is_sampled
    indices = [index for index, text in texts.items() if tidied(text) and (is_sampled or index in first_episodes)]
    return {index: checked(texts[index], f"task {index} of {dataset.source.name}") for index in indices}


def _with_mirrored(sentences: list[str], mirror: dict[str, str] | None) -> list[str]:
    """Return the distinct sentences that training will see."""
    swaps = parse_word_swaps(mirror)
    distinct = list(dict.fromkeys([*sentences, *(mirrored_sentence(each, swaps) for each in sentences if swaps)]))
    if mirror and TASK not in mirror:
        log.warning(
            f"--dataset.mirror leaves the sentences as they are, which is wrong for any that names a side. Add the "
            f"words that change places, as in --dataset.mirror.{TASK}='left right', or --dataset.mirror.{TASK}=none."
        )
    return distinct


def _announce(language: Language, added: list[str]) -> None:
    line = f"language: {plural(len(language.tasks), 'sentence')}, encoded by {language.location}"
    log.info(f"{line}; {len(added)} new: {listed(added, _N_EXAMPLES)}" if added else line)


def _announce_held_out(readings: list[Reading]) -> None:
    """Only held-out episodes have sentences that the policy does not know."""
    notable = sorted((reading for reading in readings if reading.notice()), key=lambda reading: reading.similarity)
    if notable:
        log.info(f"the held-out episodes have {plural(len(notable), 'sentence')} that training does not, such as:")
    for reading in notable[:_N_EXAMPLES]:
        reading.announce()


def _warn_if_several_tasks(policy: PolicyConfig, dataset: Dataset | Stream) -> None:
    texts = [tidied(dataset.source.tasks.get(index, "")) for index in dataset.first_episodes_of_tasks()]
    distinct = list({text.casefold(): text for text in texts if text}.values())
    if len(distinct) > 1 and not policy.uses_language:  # A plug-in may read language in its own way.
        other_type = "" if isinstance(policy, LanguagePolicyConfig) else " with --policy.type=act, diffusion or flow"
        log.warning(
            f"the dataset has {len(distinct)} tasks ({listed(distinct, _N_EXAMPLES)}), but the policy is not told "
            f"which to do. To tell it, set --policy.language_encoder={EXAMPLE}{other_type}."
        )


def _warn_if_alike(sentences: list[str], embeddings: np.ndarray) -> None:
    groups: dict[bytes, dict[str, str]] = defaultdict(dict)
    for sentence, embedding in zip(sentences, embeddings, strict=True):
        groups[embedding.tobytes()][sentence.casefold()] = sentence
    if alike := next((list(group.values()) for group in groups.values() if len(group) > 1), None):
        log.warning(
            f"the encoder gives {listed(alike, _N_EXAMPLES)} the same embedding, so the policy cannot tell them apart. "
            "Use an encoder that knows their language, or sentences that differ sooner."
        )
