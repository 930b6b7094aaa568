# LeRobot's recipe for PushT from keypoints: online, from scratch. It needs a GPU.
# With --dataset.root it trains offline instead. Add --online.enable=true to train on both kinds of data.
steps: 1000000
batch_size: 256
save_freq: 50000
eval_freq: 10000

env:
  type: pusht
  obs_type: environment_state_agent_pos
eval:
  batch_size: 10
online:
  steps_between_rollouts: 1000
  n_episodes: 10
  batch_size: 10
  capacity: 40000

policy:
  type: tdmpc
  normalization_mapping: {STATE: MIN_MAX, ENV: MIN_MAX}
  n_action_repeats: 1
  n_action_steps: 5
  discount: 0.98
