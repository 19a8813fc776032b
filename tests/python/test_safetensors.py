"""Files pass between Python's safetensors and ours."""

import torch
from safetensors.torch import save_file

TYPES = """bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float8_e4m3fn float8_e4m3fnuz float8_e5m2
    float8_e5m2fnuz float8_e8m0fnu float16 bfloat16 float32 float64 complex64"""


def test_every_type_and_shape_comes_back(probe, tmp_path):
    tensors = {name: torch.arange(6).view(2, 3).to(getattr(torch, name)) for name in TYPES.split()}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 4), 'naïve "name"': torch.ones(1)}
    tensors["float4"] = torch.arange(6, dtype=torch.uint8).view(2, 3).view(torch.float4_e2m1fn_x2)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt", "note": "é"})
    (tmp_path / "config.json").write_text("{}")
    ours = probe("copy", tmp_path)
    assert ours.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert (ours[name].dtype, ours[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(ours[name].flatten().view(torch.uint8), tensor.flatten().view(torch.uint8)), name
