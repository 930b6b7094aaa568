"""Where a process runs (DeviceEnv) and how it steps (Updater). Nothing here knows about robots."""
