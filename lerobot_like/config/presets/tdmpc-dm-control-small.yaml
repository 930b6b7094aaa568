# A small TD-MPC with TD-MPC2's options, for DeepMind Control on two CPU cores. Choose the task with --env.task.
# It learns online from 100 episodes, which are 100,000 simulator steps.
steps: 19500
batch_size: 128
log_freq: 750
save_freq: 6000
eval_freq: 19500

env:
  type: dm_control
  action_repeat: 4
eval:
  n_episodes: 10
online:  # 25 random episodes, and 25 rounds of 3.
  n_random_episodes: 25  # With few, the reacher learns the poses in which it was rewarded, and stays in them.
  steps_between_rollouts: 750
  n_episodes: 3
  batch_size: 3
  action_noise: 0.15
  capacity: 101000

policy:
  type: tdmpc
  normalization_mapping: {STATE: MIN_MAX}
  find_angle_dims: true
  state_encoder_hidden_dim: 128
  latent_dim: 64
  mlp_dim: 128
  mlp_activation: silu
  q_ensemble_size: 2
  simnorm_dim: 4
  num_bins: 32
  # Values run from 0 to action_repeat / (1 - discount), whose symlog is 4.9. The smoothing needs a margin at each end.
  vmin: -0.35
  vmax: 5.15
  bin_smoothing: 0.75
  use_max_entropy_prior: true
  horizon: 3
  discount: 0.97
  temporal_decay_coeff: 0.7
  reward_coeff: 0.2
  n_action_repeats: 1
  uncertainty_regularizer_coeff: 0.0  # No uncertainty penalty: online, it would discourage exploration.
  n_gaussian_samples: 48
  n_pi_samples: 16
  n_elites: 8
  cem_iterations: 2
  max_std: 1.0
  elite_weighting_temperature: 2.0
  target_model_momentum: 0.98
  optimizer_lr: 1.0e-3
scheduler:
  type: cosine
