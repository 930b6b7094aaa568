#!/bin/sh
# Does a longer chunk help? This trains a small ACT on aloha's cube transfer with chunks of 5 and of 50 actions, three
# seeds each, and prints the answer. It takes a few minutes on two cores. Further flags are passed on.
exec lerobot-like sweep --preset=act-aloha-insertion-small --env.task=AlohaTransferCube-v0 \
    --record.n_episodes=60 --steps=2000 --log_freq=100 --eval.n_episodes=20 --eval.n_videos=0 \
    --grid='{policy.chunk_size+policy.n_action_steps: [5, 50], seed: [1, 2, 3]}' \
    --output_dir=outputs/longer_chunk "$@"
