"""Makes a Triton model repository from models/, with ViT's ONNX export and its labels."""

import argparse
import shutil
import warnings
from pathlib import Path

MODEL = "google/vit-base-patch16-224"


def build(repository: Path, backends: Path) -> None:
    import torch
    from transformers import AutoModelForImageClassification, ViTImageProcessorPil

    model = AutoModelForImageClassification.from_pretrained(MODEL, attn_implementation="eager")
    shutil.copytree(Path(__file__).parent / "models", repository)
    (repository / "vit_ensemble/1").mkdir()  # Triton wants a version folder, even an empty one
    ViTImageProcessorPil.from_pretrained(MODEL).save_pretrained(repository / "vit_preprocess/1")
    labels = "".join(f"{model.config.id2label[i]}\n" for i in range(model.config.num_labels))
    for name in ("vit", "vit_ensemble"):
        (repository / name / "labels.txt").write_text(labels, encoding="utf-8")
    warnings.simplefilter("ignore", torch.jit.TracerWarning)  # about sizes, which are fixed here
    torch.onnx.export(
        model,
        (torch.zeros(1, 3, 224, 224),),
        repository / "vit_onnx/1/model.onnx",
        input_names=["pixel_values"],
        output_names=["logits"],
        dynamic_axes={"pixel_values": {0: "batch"}, "logits": {0: "batch"}},
        dynamo=False,
    )
    if (backends / "onnxruntime").is_dir():
        config = repository / "vit_onnx/config.pbtxt"
        config.write_text(config.read_text().replace('"python"', '"onnxruntime"'))
        (repository / "vit_onnx/1/model.py").unlink()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repository", type=Path, help="a folder that does not exist yet")
    parser.add_argument("--backend-directory", type=Path, default="/opt/tritonserver/backends")
    args = parser.parse_args()
    if args.repository.exists():
        parser.error(f"{args.repository} exists already")
    build(args.repository, args.backend_directory)
