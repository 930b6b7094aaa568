# A small TD-MPC for PushT from keypoints, offline, on two CPU cores. Set --dataset.root to the demonstrations.
steps: 8000
batch_size: 256
log_freq: 1000
save_freq: 4000
eval_freq: 8000

env:
  type: pusht
  obs_type: environment_state_agent_pos
eval:
  n_episodes: 100
  batch_size: 25

policy:
  type: tdmpc
  normalization_mapping: {STATE: MIN_MAX, ENV: MIN_MAX}
  mlp_dim: 128
  q_ensemble_size: 2
  discount: 0.98
  n_action_repeats: 1
  n_action_steps: 5
  # The data has only actions near the agent, so MPPI samples from the policy prior and not the full action range.
  n_gaussian_samples: 1
  n_pi_samples: 32
  n_elites: 4
  cem_iterations: 1
  optimizer_lr: 1.0e-3
scheduler:
  type: cosine
