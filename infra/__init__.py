"""The machines: launchers, storage, the ZeRO engine and telemetry. Nothing here knows about diffusion."""
