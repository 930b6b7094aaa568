"""ACT's network, in normalised units. Attribute names are the tensor names in LeRobot's checkpoints."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lerobot_like.features import ACTION, ENV_STATE, STATE, Batch, camera_keys
from lerobot_like.policies.act.config import ACTConfig
from lerobot_like.policies.act.transformer import Decoder, Encoder, grid_positions, sinusoids
from lerobot_like.policies.backbones import make_backbone


class ACT(nn.Module):
    vae_encoder_pos_enc: Tensor

    def __init__(self, config: ACTConfig) -> None:
        super().__init__()
        width, sizes = config.dim_model, {key: feature.shape[0] for key, feature in config.features.items()}
        self.cameras = camera_keys(config.input_features)
        self.has_state, self.has_env_state = STATE in sizes, ENV_STATE in sizes

        if self.cameras:
            self.backbone, channels = make_backbone(config.vision_backbone, config.replace_final_stride_with_dilation)
            self.encoder_img_feat_input_proj = nn.Conv2d(channels, width, kernel_size=1)
            self.encoder_img_feat_input_proj.to(memory_format=torch.channels_last)  # As its gradient will be.
        if self.has_state:
            self.encoder_robot_state_input_proj = nn.Linear(sizes[STATE], width)
        if self.has_env_state:
            self.encoder_env_state_input_proj = nn.Linear(sizes[ENV_STATE], width)
        self.encoder_latent_input_proj = nn.Linear(config.latent_dim, width)
        self.encoder_1d_feature_pos_embed = nn.Embedding(1 + self.has_state + self.has_env_state, width)
        self.encoder = Encoder(config, config.n_encoder_layers)
        self.decoder = Decoder(config)
        self.decoder_pos_embed = nn.Embedding(config.chunk_size, width)
        self.action_head = nn.Linear(width, sizes[ACTION])
        for matrix in (*self.encoder.parameters(), *self.decoder.parameters()):
            if matrix.ndim == 2:
                nn.init.xavier_uniform_(matrix)

        if config.use_vae:
            self.vae_encoder = Encoder(config, config.n_vae_encoder_layers)
            self.vae_encoder_cls_embed = nn.Embedding(1, width)
            if self.has_state:
                self.vae_encoder_robot_state_input_proj = nn.Linear(sizes[STATE], width)
            self.vae_encoder_action_input_proj = nn.Linear(sizes[ACTION], width)
            self.vae_encoder_latent_output_proj = nn.Linear(width, 2 * config.latent_dim)
            places = torch.arange(1 + self.has_state + config.chunk_size, dtype=torch.float64)
            self.register_buffer("vae_encoder_pos_enc", sinusoids(places, width).float()[None])

    def infer_style(self, inputs: Batch, actions: Tensor, is_pad: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and log-variance (batch, latent) of the style behind `actions` (batch, chunk, action)."""
        lead = [self.vae_encoder_cls_embed.weight.expand(len(actions), 1, -1)]
        if self.has_state:
            lead.append(self.vae_encoder_robot_state_input_proj(inputs[STATE])[:, None])
        tokens = torch.cat([*lead, self.vae_encoder_action_input_proj(actions)], dim=1)
        summary = self.vae_encoder(tokens, self.vae_encoder_pos_enc, F.pad(is_pad, (len(lead), 0)))[:, 0]
        mean, log_variance = self.vae_encoder_latent_output_proj(summary).float().chunk(2, dim=-1)
        return mean, log_variance

    def forward(self, inputs: Batch, style: Tensor | None = None) -> Tensor:
        """A chunk of actions (batch, chunk, action). With no `style`, the prior's mean is used."""
        if style is None:
            some_input = next(iter(inputs.values()))
            style = some_input.new_zeros(len(some_input), self.encoder_latent_input_proj.in_features)
        vectors = [self.encoder_latent_input_proj(style)]
        if self.has_state:
            vectors.append(self.encoder_robot_state_input_proj(inputs[STATE]))
        if self.has_env_state:
            vectors.append(self.encoder_env_state_input_proj(inputs[ENV_STATE]))
        tokens: list[Tensor] = [torch.stack(vectors, dim=1)]
        places: list[Tensor] = [self.encoder_1d_feature_pos_embed.weight]
        for key in self.cameras:
            grid = self.encoder_img_feat_input_proj(self.backbone(inputs[key]))
            _, channels, height, width = grid.shape
            tokens.append(grid.flatten(2).transpose(1, 2))
            places.append(grid_positions(height, width, channels, grid.device))
        positions = torch.cat(places)
        memory = self.encoder(torch.cat(tokens, dim=1), positions)
        return self.action_head(self.decoder(self.decoder_pos_embed.weight, memory, positions)).float()
