"""Cases with language and a timm backbone, which join the backends' launches."""

from tests.helpers import run_here
from tests.integration.conformance import BACKENDS, BOUNDS, assert_same_run, flags_of
from tests.language.material import write_cached_encoder, write_tasks

# ConvNeXt's features leave some parameters unused, and a ViT has some outside any layer.
POLICY_AND_BACKBONE = {
    "ddp": ("act", "test_convnext"),
    **dict.fromkeys(("fsdp", "zero3", "xla_sharded"), ("flow", "test_vit")),
}
ON_TORCH = ["ddp", "fsdp", "zero3"]


def language_cases(folder, backends):
    write_cached_encoder(folder / "encoder")
    write_tasks(folder / "tasks", [["move left"] * 9, ["move up"] * 4 + ["move right"] * 7], camera="front")
    return {f"language-{name}": [*_flags(folder, name, f"language-{name}"), *BACKENDS[name]] for name in backends}


def assert_language_matches_one_process(folder, backend):
    reference = folder / "-".join(POLICY_AND_BACKBONE[backend])
    if not reference.exists():
        assert run_here("train", *_flags(folder, backend, reference.name)) == 0
    assert_same_run(folder / f"language-{backend}", reference, BOUNDS["sgd"])


def _flags(folder, backend, name):
    policy, backbone = POLICY_AND_BACKBONE[backend]
    flags = [f"--policy.language_encoder={folder}/encoder", f"--policy.vision_backbone=timm/{backbone}"]
    flags += ["--policy.backbone_input_size=[48,48]"]
    return [flag for flag in flags_of(folder / "tasks", folder / name, policy, "sgd", *flags) if not _evaluates(flag)]


def _evaluates(flag):
    return flag.startswith(("--env", "--eval"))
