# A small TD-MPC that learns pendulum swing-up online, from scratch, on two CPU cores.
steps: 6000
batch_size: 128
log_freq: 400
save_freq: 3000
eval_freq: 6000

env:
  type: gym
  task: Pendulum-v1
eval:
  n_episodes: 20
online:
  steps_between_rollouts: 200
  n_episodes: 2

policy:
  type: tdmpc
  normalization_mapping: {STATE: MIN_MAX}
  state_encoder_hidden_dim: 128
  latent_dim: 32
  mlp_dim: 128
  q_ensemble_size: 2
  discount: 0.97
  temporal_decay_coeff: 0.8
  n_action_repeats: 1
  n_action_steps: 2
  uncertainty_regularizer_coeff: 0.0  # No uncertainty penalty: online, it would discourage exploration.
  n_gaussian_samples: 128
  n_pi_samples: 16
  n_elites: 16
  cem_iterations: 3
  target_model_momentum: 0.99
  optimizer_lr: 1.0e-3
scheduler:
  type: cosine
