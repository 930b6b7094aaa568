"""Training, evaluation and recording: where datasets, policies, simulators and backends meet."""
