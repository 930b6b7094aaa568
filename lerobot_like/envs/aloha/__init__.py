"""gym-aloha's two tasks: two ViperX arms under joint position control."""
