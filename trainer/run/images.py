"""Preflight for images: checks the data against the encoder, and resolves what depends on both."""

from dataclasses import replace

from meshmoe.models.config import ModelConfig, VisionConfig
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.data.corpus import Corpus
from meshmoe.trainer.data.pixels import ImageSettings
from meshmoe.trainer.errors import NoEffectError, UserError


def _require_encoder(vision: VisionConfig, images: ImageSettings, whose: str) -> None:
    if not vision:
        raise UserError(
            f"The data has images, and {whose} has no vision encoder. Use a vision-language model, "
            "such as model=tiny_vl."
        )
    for key in ("patch_size", "merge_size"):
        if (wanted := getattr(vision, key)) != (prepared := getattr(images, key)):
            raise UserError(
                f"The data was prepared with a {key} of {prepared}, and {whose} has "
                f"model.vision.{key}={wanted}. Prepare it with --{key.replace('_', '-')} {wanted}."
            )


def with_image_settings(model: ModelConfig, corpus: Corpus) -> ModelConfig:
    """Return the model with the image token and the image sizes that its data was prepared with."""
    if (images := corpus.images) is None:
        return model
    _require_encoder(model.vision, images, "the model")
    if (token := model.vision.image_token_id) not in (None, images.image_token_id):
        raise UserError(
            f"model.vision.image_token_id={token}, and the data's images have the token "
            f"{images.image_token_id}. Prepare it with the model's tokenizer."
        )
    keys = {key: getattr(images, key) for key in ("image_token_id", "min_pixels", "max_pixels")}
    return replace(model, vision=replace(model.vision, **keys))


def check_vision(job: Job, corpus: Corpus) -> None:
    """Refuse a teacher that cannot see the images, and encoder settings that would do nothing."""
    config = job.config
    if job.teacher is not None and corpus.images is not None:
        _require_encoder(job.teacher.model.vision, corpus.images, "objective.teacher")
    if not config.model.vision:
        return
    from meshmoe.trainer.parallel.blueprint import Blueprint

    config.vision_plan.encoder_layout(job.layout)  # raises if its sizes do not divide its ranks
    if config.vision_plan.own_ranks and not job.trains_on_images:
        raise UserError("vision_plan=dist_train would leave ranks idle: the data has no images.")
    blueprint = Blueprint.of(job)
    if not any(weight.requires_grad for weight in blueprint.unsharded.parameters()):
        raise UserError("Only the vision encoder would be trained, and the data has no images.")
    for key, is_set in (
        ("optimizer.vision_lr", config.optimizer.vision_lr is not None),
        ("vision_plan.max_saved_patches", config.vision_plan.max_saved_patches != "auto"),
    ):
        if is_set and not blueprint.trains_vision:
            cause = "it is frozen" if job.trains_on_images else "the data has no images"
            raise NoEffectError(
                f"{key} has no effect: the encoder is not trained, as {cause}.", key
            )
