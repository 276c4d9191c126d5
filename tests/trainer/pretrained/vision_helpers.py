"""Small vision-language models that transformers builds, and the same inputs for both libraries."""

import io
import itertools
import shutil

import PIL.Image
import torch
import transformers
from torch.nn import functional as F

from meshmoe.trainer import hub
from meshmoe.trainer.data.corpus import open_corpus
from meshmoe.trainer.data.loader import Loader
from meshmoe.trainer.data.tokenizer import Tokenizer
from meshmoe.trainer.pretrained.image_prompt import encode_with_images
from meshmoe.trainer.pretrained.stored import open_model
from tests.helpers import CPU
from tests.images import IMAGE_TOKEN, VIDEO_TOKEN, VISION_END, VISION_START, noise
from tests.trainer.pretrained.helpers import load, randomised, small_hf_config, store, stored

MODEL_TYPES = "qwen3_5_moe", "qwen3_vl_moe"
TOKEN_IDS = {
    "image_token_id": IMAGE_TOKEN,
    "video_token_id": VIDEO_TOKEN,
    "vision_start_token_id": VISION_START,
    "vision_end_token_id": VISION_END,
}
_ENCODER = {
    "depth": 3,
    "hidden_size": 16,
    "num_heads": 2,
    "intermediate_size": 20,
    "patch_size": 4,
    "num_position_embeddings": 9,
    "out_hidden_size": 32,
}
_PROCESSOR = {
    "patch_size": 4,
    "size": {"shortest_edge": 64, "longest_edge": 1024},
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.3, 0.4, 0.5],
}
_TEXT = {"vocab_size": 264, "bos_token_id": None, "eos_token_id": 257}


def save_multimodal(model_type, corpus, **text_changes):
    """Save a random model to `source`, with the corpus's tokenizer, in transformers' own layout."""
    text = small_hf_config(f"{model_type}_text", **_TEXT | text_changes).to_dict()
    has_deepstack = model_type == "qwen3_vl_moe"
    # A low theta, so that every frequency moves the logits. Qwen3.5 has only two.
    section = [4, 3, 1] if has_deepstack else [1, 1, 0]
    text["rope_parameters"] |= {"mrope_section": section, "rope_theta": 20.0}
    encoder = _ENCODER | ({"deepstack_visual_indexes": [0, 2]} if has_deepstack else {})
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text, vision_config=encoder, **TOKEN_IDS
    )
    model = randomised(transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained("source")
    transformers.Qwen2VLImageProcessorPil(**_PROCESSOR).save_pretrained("source")
    for name in hub.TOKENIZER_FILES:
        if (corpus / name).exists():
            shutil.copy(corpus / name, "source")
    return model


def transpose_experts(folder="source"):
    """Store Qwen3-VL-MoE's experts as its hub checkpoints do."""
    tensors = stored(folder)
    stacks = {name: one.mT.contiguous() for name, one in tensors.items() if ".experts." in name}
    store(folder, tensors | stacks)


def load_multimodal(folder):
    return load(folder, auto_class=transformers.AutoModelForImageTextToText)


def transformers_inputs(folder, ids, pictures):
    """Return transformers' inputs for one sequence, with patches from the folder's processor."""
    ids = torch.as_tensor(ids)[None]
    inputs = {"input_ids": ids, "mm_token_type_ids": (ids == IMAGE_TOKEN).int()}
    processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    return inputs | (dict(processor(pictures, return_tensors="pt")) if pictures else {})


def prompt_with_images(path, *sizes, chat=False):
    """Save images of these sizes as N.png. Return a prompt's ids, our images, and the pictures."""
    pictures = [noise(*size, seed) for seed, size in enumerate(sizes)]
    files = [f"{number}.png" for number in range(len(sizes))]
    for file, picture in zip(files, pictures, strict=True):
        picture.save(file)
    model = open_model(path)
    tokenizer = Tokenizer(model.tokenizer_files, "test")
    ids, images = encode_with_images(question(len(sizes)), files, model, tokenizer, chat=chat)
    return ids, images, pictures


def question(num_images):
    return "a<image>" * num_images + "why?"


def assert_same_logits_on_images(ours, theirs, folder):
    """Compare our model with one in transformers, whose processor is in `folder`."""
    ids, images, pictures = prompt_with_images(folder, (21, 13), (50, 70))
    expected = theirs(**transformers_inputs(folder, ids, pictures)).logits
    logits = ours.logits(torch.tensor([ids]), images=images)
    torch.testing.assert_close(logits, expected, atol=1e-5, rtol=0)
    return logits


def transformers_loss(model, job):
    """Return the loss of a job's first step, from one packed document at a time."""
    size, config = job.config.train.global_batch_size, job.config
    loader = Loader(264, size, size, 0, 1, CPU, separates_documents=True, merge_size=2)
    (batch,) = loader.training(open_corpus(config).train, 0, config.seed)
    total, counts = 0, set()
    for row, edges in enumerate(batch.documents.edges):
        for start, stop in itertools.pairwise(edges):
            inside = [one for one in batch.images if one.row == row and start <= one.start < stop]
            pictures = [PIL.Image.open(io.BytesIO(one.store.read(one.number))) for one in inside]
            inputs = transformers_inputs("source", batch.tokens[row, start:stop], pictures)
            labels = batch.labels[row, start:stop]
            total += F.cross_entropy(model(**inputs).logits[0], labels, reduction="sum")
            counts.add(min(len(inside), 2))
    assert counts == {0, 1, 2}, "the step must have documents with no, one and several images"
    return total / (batch.labels >= 0).sum()
