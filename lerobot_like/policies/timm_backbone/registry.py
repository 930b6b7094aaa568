"""Looking a model up in timm's own list. No other source is used, so no name can load code or reach a file."""

import difflib
from typing import Any

import numpy as np

from lerobot_like.errors import InputError
from lerobot_like.features import Arrays
from lerobot_like.policies.timm_backbone.config import TimmModel

_N_SUGGESTIONS = 5


def resolved_name(model: TimmModel) -> str:
    """Return the name as timm spells it, or raise an InputError with the nearest ones."""
    import timm

    architecture, _, tag = model.name.partition(".")
    architectures = {name.lower(): name for name in timm.list_models()}
    if architecture not in architectures:
        containing = sorted((name for name in architectures if architecture and architecture in name), key=len)
        near = [*containing, *difflib.get_close_matches(architecture, architectures, _N_SUGGESTIONS, cutoff=0.5)]
        suggestions = ", ".join(f"timm/{name}" for name in list(dict.fromkeys(near))[:_N_SUGGESTIONS])
        advice = f"Did you mean {suggestions}?" if near else "timm.list_models() lists them."
        raise InputError(f"timm {timm.__version__} has no model named {architecture!r}. {advice}")
    if not tag:
        return architectures[architecture]
    tagged = {name.lower(): name for name in timm.list_models(f"{architectures[architecture]}.*", include_tags=True)}
    if model.name not in tagged:
        tags = ", ".join(name.partition(".")[2] for name in tagged.values()) or "none"
        raise InputError(f"timm {timm.__version__} has no weights {tag!r} for {architecture}. Its tags are: {tags}.")
    return tagged[model.name]


def data_config(model: TimmModel) -> Any:
    """Return timm's `PretrainedCfg`, which says what input the model was made for."""
    from timm.models import PretrainedCfg, get_pretrained_cfg

    return get_pretrained_cfg(resolved_name(model)) or PretrainedCfg()


def image_stats(model: TimmModel) -> Arrays:
    """Return the mean and the deviation by which the model's images are normalized, each (3, 1, 1)."""
    config = data_config(model)
    return {name: np.array(getattr(config, name), np.float32).reshape(-1, 1, 1) for name in ("mean", "std")}
