"""Any registered Gymnasium environment with continuous actions."""
