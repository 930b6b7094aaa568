"""One policy's score in Python, through the server, and through the server from its ONNX export.

python -m benchmarks.serving.parity outputs/quickstart
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.serving.launch import served
from lerobot_like import evaluate, export


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policy", type=Path)
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("--seed", type=int, default=10_000)
    arguments = parser.parse_args()
    flags = {"seed": arguments.seed, "eval": {"n_episodes": arguments.episodes, "n_videos": 0}}
    with tempfile.TemporaryDirectory() as scratch:
        in_python = evaluate(arguments.policy, Path(scratch, "python"), **flags)
        scores = {"In Python": in_python}
        exported = export(arguments.policy, Path(scratch, "onnx"), format="onnx")
        for name, policy in {"Through the server": arguments.policy, "From its ONNX export": exported}.items():
            with served(policy) as (url, _):
                scores[name] = evaluate(url, Path(scratch, name), env=in_python["env"], **flags)
    print("| | Success | Episodes with another outcome than in Python | With another length |\n|---|---|---|---|")
    for name, score in scores.items():
        pairs = list(zip(score["per_episode"], in_python["per_episode"], strict=True))
        outcomes, lengths = (sum(own[key] != other[key] for own, other in pairs) for key in ("success", "length"))
        print(f"| {name} | {score['overall']['pc_success']:.0f}% | {outcomes} | {lengths} |")


if __name__ == "__main__":
    main()
