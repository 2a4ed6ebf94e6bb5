"""The driver, NVRTC and NVML. No other layer imports `cuda`."""
