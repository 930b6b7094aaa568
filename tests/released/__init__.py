"""What a release has promised: its stored files, its results, its flags and its names."""

from pathlib import Path

FIXTURES = Path(__file__).with_name("6a73b72")
