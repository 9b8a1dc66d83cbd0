"""The GPU baseline: timm's Xception with SiLU instead of ReLU, in eager PyTorch and fp32.

The time includes copying the inputs to the device and the outputs back to the host.
"""

import sys

from tests.benchmarks.baseline_process import serve_workload


def create_workload(device, batch_count, batch_size, size_pixels):
    try:
        import timm
        import torch
    except ImportError as error:
        sys.exit(
            f"{sys.executable} cannot import {error.name}, which only this baseline needs. Run "
            "`pip install torch torchvision timm` in another virtual environment, and set "
            "TORCH_PYTHON to its interpreter."
        )
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"The torch package of {sys.executable} cannot use the GPU. Install a CUDA build.")
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False  # Use true fp32, as Toponode does.
    network = timm.create_model("legacy_xception", num_classes=3)
    for module in list(network.modules()):
        for name, child in module.named_children():
            if isinstance(child, torch.nn.ReLU):
                setattr(module, name, torch.nn.SiLU(child.inplace))
    network.eval().to(device)
    batches = torch.rand(batch_count, batch_size, 1, size_pixels, size_pixels) * 2 - 1

    @torch.inference_mode()
    def classify_batches():
        for batch in batches:
            network(batch.to(device).expand(-1, 3, -1, -1)).cpu()  # .cpu() waits for the device.

    return classify_batches


if __name__ == "__main__":
    serve_workload(create_workload)
