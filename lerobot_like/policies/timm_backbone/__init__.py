"""Any timm model as a policy's image encoder: `--policy.vision_backbone=timm/NAME`."""
