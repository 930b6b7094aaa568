"""The `lerobot-like` program."""

import importlib
import importlib.metadata
import sys

VERBS = {
    "train": "Train a policy, and evaluate it as it learns.",
    "eval": "Score a checkpoint in simulation.",
    "record": "Record scripted demonstrations as a LeRobot v3.0 dataset.",
    "inspect": "Describe a dataset, and find what is wrong with it.",
    "convert": "Write any readable dataset as LeRobot v3.0.",
    "export": "Write a policy as a checkpoint that LeRobot loads.",
    "report": "Write one HTML page about one run or several.",
    "presets": "List the presets.",
    "doctor": "Say what this machine can run, and how to mend what it cannot.",
}


def main(arguments: list[str] | None = None) -> int:
    verb, *rest = (sys.argv[1:] if arguments is None else arguments) or [""]
    if verb in VERBS:
        return importlib.import_module(f"lerobot_like.scripts.{verb}").main(rest)
    if verb in ("-h", "--help"):
        print("usage: lerobot-like VERB [--flag=value ...]\n")
        print("\n".join(f"  {name:<8} {job}" for name, job in VERBS.items()))
        print("\n`lerobot-like VERB --help` lists a verb's flags.")
        return 0
    if verb == "--version":
        print(importlib.metadata.version("lerobot_like"))
        return 0
    found = f"there is no verb {verb!r}" if verb else "a verb is missing"
    print(f"error: {found}. Use one of: {', '.join(VERBS)}.", file=sys.stderr)
    return 2


if __name__ == "__main__":
    sys.exit(main())
