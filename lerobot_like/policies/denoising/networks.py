"""Building the shared networks from a config."""

from torch import nn

from lerobot_like.features import camera_keys
from lerobot_like.policies.denoising.config import HEAD_GROUPS, DenoisingConfig
from lerobot_like.policies.kernels.swap import use_cpu_kernels
from lerobot_like.policies.networks.film import FilmMLP, FilmSizes, FilmTransformer, mlp
from lerobot_like.policies.networks.observation_encoder import ObservationEncoder
from lerobot_like.policies.networks.unet import UNet


def make_observation_encoder(config: DenoisingConfig) -> ObservationEncoder:
    return ObservationEncoder(
        state_dim=sum(feature.shape[0] for feature in config.input_features.values() if feature.type != "VISUAL"),
        image_sizes={key: config.image_sizes(key) for key in camera_keys(config.input_features)},
        backbone=config.backbone,
        norm="group" if config.use_group_norm else "batch",
        n_keypoints=config.spatial_softmax_num_keypoints,
        encoder_per_camera=config.use_separate_rgb_encoder_per_camera,
        camera_history=config.camera_history,
    )


def make_denoiser(config: DenoisingConfig, global_cond_dim: int) -> tuple[nn.Module, nn.Module]:
    """Return the network that encodes the condition once for a chunk, and the one that runs at each denoising step."""
    if config.denoiser == "unet":
        return nn.Identity(), _make_unet(config, global_cond_dim)
    cond_encoder = mlp(global_cond_dim, config.cond_dim, config.cond_dim, config.cond_dim)
    sizes = FilmSizes(
        *config.chunk_shape,
        dim=config.denoiser_dim,
        n_layers=config.num_layers,
        cond_dim=config.cond_dim,
        timestep_embed_dim=config.diffusion_step_embed_dim,
        dropout=config.dropout,
        gradient_checkpointing=config.gradient_checkpointing,
    )
    denoiser = FilmMLP(sizes) if config.denoiser == "mlp" else FilmTransformer(sizes, config.num_heads)
    use_cpu_kernels(cond_encoder, denoiser)
    return cond_encoder, denoiser


def _make_unet(config: DenoisingConfig, global_cond_dim: int) -> UNet:
    unet = UNet(
        config.chunk_shape[1],
        global_cond_dim,
        down_dims=config.down_dims,
        timestep_embed_dim=config.diffusion_step_embed_dim,
        kernel_size=config.kernel_size,
        n_groups=config.n_groups,
        n_head_groups=HEAD_GROUPS,
        use_film_scale=config.use_film_scale_modulation,
        gradient_checkpointing=config.gradient_checkpointing,
    )
    # The timestep encoder's Mish is tiny, and the results of existing runs depend on torch's rounding there.
    use_cpu_kernels(unet, exclude=[unet.level_mlp[1]])
    return unet
