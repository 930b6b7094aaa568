"""ACT's network (Section IV-C), in normalized units. Attribute names are the tensor names in LeRobot's checkpoints."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lerobot_like.features import ACTION, ENV_STATE, STATE, Batch, camera_keys
from lerobot_like.policies.act.config import ACTConfig
from lerobot_like.policies.act.transformer import Decoder, Encoder, sinusoidal_embedding, sinusoidal_embedding_2d
from lerobot_like.policies.networks.backbones import make_backbone


class ACT(nn.Module):
    vae_encoder_pos_enc: Tensor

    def __init__(self, config: ACTConfig) -> None:
        super().__init__()
        dim = config.dim_model
        sizes = {key: feature.shape[0] for key, feature in config.features.items()}
        self.cameras = camera_keys(config.input_features)
        self.has_state = STATE in sizes
        self.has_env_state = ENV_STATE in sizes

        if self.cameras:
            self.backbone, channels = make_backbone(config.backbone, config.replace_final_stride_with_dilation)
            self.encoder_img_feat_input_proj = nn.Conv2d(channels, dim, kernel_size=1)
            self.encoder_img_feat_input_proj.to(memory_format=torch.channels_last)  # To match its gradient's layout.
        if self.has_state:
            self.encoder_robot_state_input_proj = nn.Linear(sizes[STATE], dim)
        if self.has_env_state:
            self.encoder_env_state_input_proj = nn.Linear(sizes[ENV_STATE], dim)
        self.encoder_latent_input_proj = nn.Linear(config.latent_dim, dim)
        self.encoder_1d_feature_pos_embed = nn.Embedding(1 + self.has_state + self.has_env_state, dim)
        self.encoder = Encoder(config, config.n_encoder_layers)
        self.decoder = Decoder(config)
        self.decoder_pos_embed = nn.Embedding(config.chunk_size, dim)
        self.action_head = nn.Linear(dim, sizes[ACTION])
        for parameter in (*self.encoder.parameters(), *self.decoder.parameters()):
            if parameter.ndim == 2:
                nn.init.xavier_uniform_(parameter)

        if config.use_vae:
            self.vae_encoder = Encoder(config, config.n_vae_encoder_layers)
            self.vae_encoder_cls_embed = nn.Embedding(1, dim)
            if self.has_state:
                self.vae_encoder_robot_state_input_proj = nn.Linear(sizes[STATE], dim)
            self.vae_encoder_action_input_proj = nn.Linear(sizes[ACTION], dim)
            self.vae_encoder_latent_output_proj = nn.Linear(dim, 2 * config.latent_dim)
            positions = torch.arange(1 + self.has_state + config.chunk_size, dtype=torch.float64)
            self.register_buffer("vae_encoder_pos_enc", sinusoidal_embedding(positions, dim).float()[None])

    def encode_latent(self, inputs: Batch, actions: Tensor, is_pad: Tensor) -> tuple[Tensor, Tensor]:
        """Run the CVAE encoder on the state and on `actions`, (B, T, A), whose padding mask is `is_pad`, (B, T).

        Return the mean and the log-variance of the latent z, each (B, latent_dim).
        """
        prefix = [self.vae_encoder_cls_embed.weight.expand(len(actions), 1, -1)]
        if self.has_state:
            prefix.append(self.vae_encoder_robot_state_input_proj(inputs[STATE])[:, None])
        tokens = torch.cat([*prefix, self.vae_encoder_action_input_proj(actions)], dim=1)
        key_padding_mask = F.pad(is_pad, (len(prefix), 0))
        cls_token = self.vae_encoder(tokens, self.vae_encoder_pos_enc, key_padding_mask)[:, 0]
        mean, log_variance = self.vae_encoder_latent_output_proj(cls_token).float().chunk(2, dim=-1)
        return mean, log_variance

    def forward(self, inputs: Batch, latent: Tensor | None = None, task: Tensor | None = None) -> Tensor:
        """Run the CVAE decoder and return a chunk, (B, chunk_size, A). `latent` defaults to the prior's mean, zero.

        `task`, (B, dim_model), is added to every token. A token of its own would cost more, and be attended to later.
        """
        if latent is None:
            any_input = next(iter(inputs.values()))
            latent = any_input.new_zeros(any_input.shape[0], self.encoder_latent_input_proj.in_features)
        vector_tokens = [self.encoder_latent_input_proj(latent)]
        if self.has_state:
            vector_tokens.append(self.encoder_robot_state_input_proj(inputs[STATE]))
        if self.has_env_state:
            vector_tokens.append(self.encoder_env_state_input_proj(inputs[ENV_STATE]))
        tokens: list[Tensor] = [torch.stack(vector_tokens, dim=1)]
        pos_embeds: list[Tensor] = [self.encoder_1d_feature_pos_embed.weight]
        for key in self.cameras:
            feature_map = self.encoder_img_feat_input_proj(self.backbone(inputs[key]))
            _, dim, height, width = feature_map.shape
            tokens.append(feature_map.flatten(2).transpose(1, 2))
            pos_embeds.append(sinusoidal_embedding_2d(height, width, dim, feature_map.device))
        pos_embed = torch.cat(pos_embeds)
        x = torch.cat(tokens, dim=1)
        memory = self.encoder(x if task is None else x + task[:, None], pos_embed)
        return self.action_head(self.decoder(self.decoder_pos_embed.weight, memory, pos_embed)).float()
