"""The `lerobot-like` program, which dispatches to one module for each verb."""

import importlib
import importlib.metadata
import sys

VERBS = {
    "train": "Train a policy, and evaluate it during training.",
    "eval": "Evaluate a checkpoint in simulation.",
    "sweep": "Train a grid of settings side by side, and compare the runs.",
    "compare": "Say which runs or evaluations are better, and whether the data can tell.",
    "record": "Record scripted demonstrations as a LeRobot v3.0 dataset.",
    "inspect": "Describe a dataset and check it for problems.",
    "convert": "Convert any supported dataset to LeRobot v3.0.",
    "export": "Export a policy as a LeRobot checkpoint or an ONNX graph.",
    "serve": "Serve a policy to robots, over openpi's WebSocket protocol.",
    "report": "Write an HTML report on one or more runs.",
    "presets": "List the presets.",
    "doctor": "Check what this machine can run, and suggest fixes.",
}


def main(arguments: list[str] | None = None) -> int:
    if arguments is None:
        arguments = sys.argv[1:]
    verb = arguments[0] if arguments else ""
    if verb in VERBS:
        return importlib.import_module(f"lerobot_like.scripts.{verb}").main(arguments[1:])
    if verb in ("-h", "--help"):
        print("usage: lerobot-like VERB [--flag=value ...]\n")
        print("\n".join(f"  {name:<8} {summary}" for name, summary in VERBS.items()))
        print("\n`lerobot-like VERB --help` shows a verb's main flags and examples.")
        return 0
    if verb == "--version":
        print(importlib.metadata.version("lerobot_like"))
        return 0
    problem = f"there is no verb {verb!r}" if verb else "a verb is missing"
    print(f"error: {problem}. Use one of: {', '.join(VERBS)}.", file=sys.stderr)
    return 2


if __name__ == "__main__":
    sys.exit(main())
