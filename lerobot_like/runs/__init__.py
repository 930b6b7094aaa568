"""What a run leaves behind: its folder, logs, report and upload. It takes plain values, never a TrainConfig."""
