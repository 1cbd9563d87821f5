"""One small layer of every text and vision encoder that transformers ships, on the CPU.

    python -m benchmarks.coverage [MODEL_TYPE ...]

Each is imported in fp32 with a dynamic batch, and length if it has one, and goes through the stages
of `compile_model`, with the kernels' references in their place. Its outputs must be PyTorch's.
"""

import copy
import multiprocessing
import os
import resource
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch
import transformers
from transformers.models.auto import modeling_auto as auto

from tvm_cutlass_byoc import CutlassError
from tvm_cutlass_byoc.compiling import simulate
from tvm_cutlass_byoc.frontend import from_huggingface
from tvm_cutlass_byoc.frontend.torch.calls import named_outputs
from tvm_cutlass_byoc.options import Options
from zoo.models import perturb, relative_error

MAX_ERROR, BATCH, SEQ = 1e-4, 2, 12
MOST_BYTES = 10 << 30
TEXT = {*auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, *auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES}
VISION = {*auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES, *auto.MODEL_FOR_IMAGE_MAPPING_NAMES}
# These only wrap timm's models or the others, or they decode, detect objects or take video.
OTHERS = {
    *auto.MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES,
    *auto.MODEL_FOR_VIDEO_CLASSIFICATION_MAPPING_NAMES,
}
OTHERS |= {"timm_backbone", "timm_wrapper", "depth_pro", "imagegpt", "videoprism_vision_model"}
OTHERS |= {"emu3", "llama4", "mllama", "shieldgemma2"}
# Where the default config does not run, or is too large.
SETTINGS = {
    "efficientnet": {
        "width_coefficient": 0.5,
        "depth_coefficient": 1.0,
        "image_size": 64,
        "hidden_dim": 640,
    },
    "esm": {"vocab_size": 33, "pad_token_id": 1},
    "funnel": {"architectures": ["FunnelModel"]},
    "t5gemma": {"is_encoder_decoder": False, "encoder": {"num_hidden_layers": 1, "vocab_size": 99}},
    "xmod": {"default_language": "en_XX"},
}
CLASSES = {
    "metaclip_2": "MetaClip2VisionModel",
    "perceiver": "PerceiverForSequenceClassification",
    "pp_lcnet": "PPLCNetForImageClassification",
    "siglip2": "Siglip2TextModel",
}
ONE_LAYER = ("num_hidden_layers", "num_layers", "encoder_layers", "n_layers", "num_global_layers")
ONE_A_STAGE = ("depths", "depth", "block_sizes", "num_block_repeats", "stage_num_blocks")
NARROW = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}


def small_configs(kind):
    """Narrow if the model allows it, else at its own widths, and else at its own depth too."""
    config = transformers.AutoConfig.for_model(kind, **SETTINGS.get(kind, {}))
    if kind in VISION:
        config = getattr(
            config, "text_config" if "Text" in CLASSES.get(kind, "") else "vision_config", config
        )
    whole = copy.deepcopy(config)
    config.update({name: 1 for name in ONE_LAYER if isinstance(vars(config).get(name), int)})
    for name in ONE_A_STAGE:
        if isinstance(depths := vars(config).get(name), list | tuple):
            setattr(config, name, [1] * len(depths))
    if isinstance(vars(config).get("layer_types"), list):
        config.layer_types = config.layer_types[:1]
    narrow = copy.deepcopy(config)
    narrow.update({k: v for k, v in NARROW.items() if isinstance(vars(config).get(k), int)})
    if isinstance(vars(config).get("intermediate_size"), int):
        narrow.intermediate_size = 128
    if isinstance(patch := vars(config).get("patch_size"), int) and "depths" not in vars(config):
        narrow.image_size = 4 * patch
    return narrow, config, whole


def sample(model):
    random = np.random.default_rng(0)
    if model.main_input_name == "pixel_values":
        size = getattr(model.config, "image_size", None) or 224
        shape = BATCH, getattr(model.config, "num_channels", 3), *np.broadcast_to(size, 2)
        return {"pixel_values": random.standard_normal(shape, "float32")}
    mask = (np.arange(SEQ) < np.array([[SEQ], [SEQ - 3]])).astype("int64")
    return {"input_ids": random.integers(5, 20, (BATCH, SEQ)), "attention_mask": mask}


def reference(kind):
    """A model that runs in PyTorch, with its inputs and its outputs."""
    for config in small_configs(kind):
        try:
            torch.manual_seed(0)
            is_encoder = kind in auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES
            maker = transformers.AutoModelForTextEncoding if is_encoder else transformers.AutoModel
            make = getattr(transformers, CLASSES[kind]) if kind in CLASSES else maker.from_config
            model = perturb(make(config))
            model = model.get_encoder() if config.is_encoder_decoder and not is_encoder else model
            model.config.use_cache = False
            inputs = sample(model)
            with torch.no_grad():
                tensors = {name: torch.from_numpy(x) for name, x in inputs.items()}
                return model, inputs, named_outputs(model(**tensors, return_dict=True))
        except Exception as error:
            failure = error
    raise failure


def try_one(kind):
    """A verdict, and what there is to say."""
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        model, inputs, expected = reference(kind)
    except Exception as error:
        return "no sample", f"{type(error).__name__}: {error}"
    for verdict, sizes in (("right", ((1, 4), (4, 16))), ("right, static", (BATCH, SEQ))):
        try:
            mod, params = from_huggingface(model, *sizes, "float32")
            types = {"token_type_ids": np.zeros((BATCH, SEQ), "int64")}
            found = simulate(mod, params, Options(90, tune=False))(**inputs, **types)
            pairs = zip(found, expected.values(), strict=True)
            error = np.max([relative_error(ours, theirs.numpy()) for ours, theirs in pairs])
            return verdict if error <= MAX_ERROR else "WRONG", f"{error:.0e}"
        except Exception as error:
            failure = error
    return "refused" if isinstance(failure, CutlassError) else "CRASHED", repr(failure)


def main():
    kinds, counts = sys.argv[1:] or sorted((TEXT | VISION) - OTHERS), Counter()
    os.environ["OMP_NUM_THREADS"] = "1"
    workers = len(os.sched_getaffinity(0))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for kind, (verdict, detail) in zip(kinds, pool.map(try_one, kinds), strict=True):
            counts[verdict] += 1
            print(f"{kind:28} {verdict:14} {' '.join(detail.split())[:300]}", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    return bool(counts["WRONG"] or counts["CRASHED"])


if __name__ == "__main__":
    sys.exit(main())
