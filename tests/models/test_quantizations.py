import pytest

from anvil.models.cache import InstallError
from anvil.models.downloads.quantizations import select_model_files

FILES = [
    "README.md",
    "Coder-BF16.gguf",
    "Coder-F16.gguf",
    "Coder-IQ4_XS.gguf",
    "Coder-Q6_K.gguf",
    "Coder-Q6_K_L.gguf",
    "Coder-UD-Q4_K_XL.gguf",
    "coder.q4_k_m.gguf",
    "imatrix_calibration.gguf",
    "mmproj-F16.gguf",
]


@pytest.mark.parametrize(
    ("quantization", "file"),
    [
        (None, "coder.q4_k_m.gguf"),
        ("F16", "Coder-F16.gguf"),
        ("bf16", "Coder-BF16.gguf"),
        ("Q6_K", "Coder-Q6_K.gguf"),
        ("IQ4_XS", "Coder-IQ4_XS.gguf"),
        ("UD-Q4_K_XL", "Coder-UD-Q4_K_XL.gguf"),
        ("Q4_K_XL", "Coder-UD-Q4_K_XL.gguf"),
        ("Coder-Q6_K_L.gguf", "Coder-Q6_K_L.gguf"),
    ],
)
def test_a_quantization_selects_only_the_matching_file(quantization, file):
    assert select_model_files("a/b", FILES, quantization) == [file]


@pytest.mark.parametrize("file", ["model.gguf", "model-imatrix-Q2_K.gguf", "MODEL.GGUF"])
def test_a_single_model_is_selected_by_default(file):
    assert select_model_files("a/b", [file, "mmproj-model.gguf"], None) == [file]


def test_an_unsplit_file_is_preferred_to_its_shards():
    files = ["m-q8_0-00001-of-00002.gguf", "m-q8_0-00002-of-00002.gguf", "m-q8_0.gguf"]
    assert select_model_files("a/b", files, "Q8_0") == ["m-q8_0.gguf"]


@pytest.mark.parametrize(
    ("files", "quantization", "message"),
    [
        (FILES, "Q4", "has no Q4. Write a/b:NAME with one of: BF16, F16, IQ4_XS, Q4_K_M, Q6_K,"),
        (["7b-Q4_K_M.gguf", "9b-Q4_K_M.gguf"], None, "several.*7b-Q4_K_M.gguf, 9b-Q4_K_M.gguf"),
        (["m-Q2_K.gguf", "m-F32.gguf"], None, "several.*F32, Q2_K"),
        (["model.safetensors"], None, "has no GGUF model"),
        (["m-Q8_0-00001-of-00002.gguf"], None, "is missing some shards"),
    ],
)
def test_an_ambiguous_or_missing_quantization_is_an_error(files, quantization, message):
    with pytest.raises(InstallError, match=message):
        select_model_files("a/b", files, quantization)
