# One small flow policy that learns Meta-World's MT10 from the state and each task's sentence, on two CPU cores.
# It needs the metaworld and language extras.
steps: 10000
batch_size: 256
log_freq: 1000
save_freq: 5000
eval_freq: 10000

env:
  type: metaworld
  task: MT10
  obs_type: environment_state_agent_pos
record:
  n_episodes: 100
  action_noise: 0.1  # With much more, the expert drops the peg.
eval:
  n_episodes: 20
  batch_size: 10

dataset:
  # The two objects and the goal, each with a fourth value to be as wide as the state, for use_point_offsets.
  columns:
    observation.environment_state:
      - observation.environment_state[4:8]
      - observation.environment_state[11:15]
      - observation.environment_state[36:39]
      - observation.environment_state[3:4]

policy:
  type: flow
  language_encoder: sentence-transformers/all-MiniLM-L6-v2
  # The experts switch when the hand is within 2 cm of an object, and it moves up to 1 cm in a step.
  use_point_offsets: true
  fourier_bands: 3
  n_obs_steps: 1
  horizon: 4
  n_action_steps: 2
  drop_n_last_frames: 3
  hidden_dim: 128
  num_layers: 2
  cond_dim: 192
  diffusion_step_embed_dim: 32
  # Each state has one right action, which the noisy end of the path learns.
  time_sampling_beta_alpha: 1.5
  time_sampling_beta_beta: 1.0
  num_inference_steps: 4
  optimizer_lr: 2.0e-3
  optimizer_weight_decay: 1.0e-2
  scheduler_warmup_steps: 200
