"""Adds the vision encoder to a decoder's estimate: on the same ranks, or on ranks of its own.

Under hetero_parallel the parts take turns, so their times add, and the peak is the higher of their
turns. Under dist_train they overlap, and the peak is that of the fuller part's rank.
"""

import functools
import math
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from meshmoe.trainer.config.layout import Layout
from meshmoe.trainer.config.vision_plan import VisionPlanConfig
from meshmoe.trainer.planner.cost.encoder import Cost, Encoder, with_headroom
from meshmoe.trainer.planner.cost.machine import latency_steps
from meshmoe.trainer.planner.cost.memory.buffers import Bytes
from meshmoe.trainer.planner.cost.memory.peak import Memory
from meshmoe.trainer.planner.cost.setting import Setting, Workload
from meshmoe.trainer.planner.cost.timing import Time


class Encoders:
    """The model's encoder and a teacher's, which share one plan. Either may be missing."""

    def __init__(self, workload: Workload, plan: VisionPlanConfig, layout: Layout) -> None:
        self.workload, self.plan, self.layout = workload, plan, layout
        self.images, self.is_apart = workload.profile.images, plan.kind == "dist_train"
        teacher = workload.frozen if workload.profile.teacher else None
        models = [one for one in (workload, teacher) if one and one.config.model.vision]
        self.all = [Encoder(one, plan, layout) for one in models]
        self.own, self.is_trained = self.all[0], self.all[0].is_trained
        self.streams = self.is_apart and self.is_trained
        # DPO's reference differs from the model only where that is trained.
        has_reference = workload.config.objective.kind == "dpo" and self.is_trained
        self.frozen = [self.own] if has_reference else self.all[1:]

        self.held = Bytes(activations=sum(one.inputs_and_outputs for one in self.all))
        for one in self.all:
            self.held = self.held.plus(one.state)
        running = max((one.running for one in self.all), key=sum) if self.images else Bytes()
        self.running = self.held.plus(running)

    def at_peak(self, saved: int) -> Bytes:
        """Return the encoders' memory during their passes, if so many patches may be saved."""
        own = self.own
        # One wave backpropagates its saved micro-batches first, and then recomputes the others.
        patches = saved + own.pass_patches if self.streams else max(saved, own.pass_patches)
        patches = min(patches, max(own.most_patches, saved))
        return self.running.plus(Bytes(activations=patches * own.patch_bytes))


class Vision:
    """The encoders beside one layout of the decoder."""

    def __init__(self, encoders: Encoders, setting: Setting) -> None:
        self.encoders, self.setting = encoders, setting
        self._waves = setting.micro_batches if encoders.streams else 1
        keeps = encoders.is_apart or setting.choice.keep_gathered
        self._regathers = encoders.is_trained and not keeps

    @functools.cached_property
    def _features(self) -> tuple[float, float, float]:
        """The bytes that a decoder rank gets on average and at most, and the encoder's sends."""
        setting, encoders, layout = self.setting, self.encoders, self.setting.layout
        if (images := encoders.images) is None:
            return 0, 0, 0
        per_token = setting.model.vision.patches_per_token
        token_bytes = sum(one.token_bytes for one in (encoders.own, *encoders.frozen))
        rows = setting.micro_batches * setting.choice.micro_batch
        tensor_shards = layout.tensor if setting.sequence_parallel else 1
        shards = layout.ring * layout.ulysses * tensor_shards
        mean = images.patches / per_token / layout.size("data") / shards
        # A rank's positions may hold nothing but image tokens.
        most = with_headroom(images.most_patches(rows), images.largest) / per_token
        most = min(most, rows * setting.tokens / setting.choice.micro_batch / tensor_shards)
        stages = setting.choice.stages
        spans = enumerate(stages.spans)
        readers = {
            stages.rank_of(n) for n, span in spans if setting.model.takes_image_features(span)
        }
        sent = encoders.own.load.patches / per_token / encoders.layout.size("sequence")
        sent *= len(readers) * layout.tensor / tensor_shards
        return mean * token_bytes, most * token_bytes, sent * token_bytes

    def beside_decoder(self, saved: int) -> Bytes:
        """Return what a decoder rank holds for the encoders, through the decoder's passes."""
        encoders, own = self.encoders, self.encoders.own
        features = Bytes(activations=self._features[1] * (2 if encoders.is_trained else 1))
        if encoders.is_apart:
            return features
        gathered = own.gathered_bytes if encoders.is_trained and not self._regathers else 0
        saving = Bytes(gathered=gathered, activations=saved * own.patch_bytes)
        return encoders.held.plus(features).plus(saving)

    def encoder_memory(self, saved: int) -> Bytes:
        """Return the encoders' own peak, with the buffers of the features' all_to_all."""
        load = self.encoders.own.load
        sent = self._features[2] * self.encoders.own.most_patches / (load.patches or 1)
        return self.encoders.at_peak(saved).plus(Bytes(activations=2 * sent))

    def memory(self, decoder: Memory, saved: int) -> Memory:
        """Return the peak of the fullest rank of either part."""
        in_decoder = decoder.parts.plus(self.beside_decoder(saved))
        in_encoder = self.encoder_memory(saved)
        if not self.encoders.is_apart:
            in_encoder = in_encoder.plus(decoder.at_rest)
        # To return the features' gradients, a rank concatenates and then permutes them.
        returning = Bytes(activations=2 * self._features[1] if self.encoders.is_trained else 0)
        returning = returning.plus(decoder.at_rest).plus(self.beside_decoder(saved))
        return decoder._replace(parts=max(in_decoder, in_encoder, returning, key=sum))

    def saved_patches(self, decoder: Memory) -> int:
        """Return `max_saved_patches`: as it is pinned, or as many as are useful and fit."""
        own, usable = self.encoders.own, self.setting.workload.machine.usable
        if (wish := self.encoders.plan.max_saved_patches) != "auto":
            return min(wish, own.most_patches)
        if not own.is_trained:
            return 0
        saved = own.most_patches
        if self.memory(decoder, 0).peak > usable:
            return 0
        while saved and (excess := self.memory(decoder, saved).peak - usable) > 0:
            saved = max(0, saved - math.ceil(excess / own.patch_bytes))
        return saved if self.recomputed(saved) < 1 else 0

    def recomputed(self, saved: int) -> float:
        """Return the fraction of the patches that run forward twice. A micro-batch is not split."""
        own = self.encoders.own
        if not own.is_trained or saved >= own.load.most_patches:
            return 0
        passes = own.passes(self._waves)
        return max(0, 1 - saved * passes // own.load.patches / passes)

    def _phases(self, saved: int) -> list[tuple[Encoder, Cost, float]]:
        """List the encoders' work in a step, each with how often it runs."""
        own, waves = self.encoders.own, self._waves
        phases = [
            (own, own.gather, 2 if self._regathers else 1),
            (own, own.forward(waves), 1 + self.recomputed(saved)),
            (own, own.backward(waves), 1),
            (own, own.reduce, 1),
        ]
        for one in self.encoders.frozen:
            phases += (one, one.gather, 1), (one, one.forward(1), 1)
        return phases

    def encoder_seconds(self, saved: int) -> float:
        """Time the encoders' work on their busiest rank."""
        return sum(cost.seconds * times for _, cost, times in self._phases(saved))

    def _exchange_seconds(self) -> float:
        """Time the all_to_all of one wave's features, or of their gradients."""
        machine = self.setting.workload.machine
        if self.encoders.images is None or machine.world_size == 1:
            return 0
        link = (machine.speeds.across if machine.nodes > 1 else machine.speeds.within)["all_to_all"]
        received, _, sent = self._features
        latency = latency_steps("all_to_all", machine.world_size) * link.latency
        return max(received, sent) / self._waves / link.bandwidth + latency

    def time(self, decoder: Time, saved: int) -> Time:
        """Add the seconds by which the encoders lengthen the decoder's step."""
        encoders, own, exchange = self.encoders, self.encoders.own, self._exchange_seconds()
        if not encoders.is_apart:
            exchanges = 2 if encoders.is_trained else 1
            return decoder._replace(encoder=self.encoder_seconds(saved) + exchanges * exchange)
        # The decoder waits for all the features of a teacher, or of DPO's reference.
        before = sum(one.gather.seconds + one.forward(1).seconds for one in encoders.frozen)
        if encoders.is_trained:
            total = self._streamed_seconds(decoder, saved)
        else:  # it encodes the next step's images meanwhile
            total = max(decoder.total, own.gather.seconds + own.forward(1).seconds) + exchange
        return decoder._replace(encoder=before + total - decoder.total)

    def _streamed_seconds(self, decoder: Time, saved: int) -> float:
        """Time a step in which the encoder runs every wave forward, and then each one backward."""
        setting, own, waves = self.setting, self.encoders.own, self._waves
        assert self.encoders.images is not None
        forward, passes = own.forward(waves).seconds, decoder.total - decoder.optimizer
        backward = own.backward(waves).seconds + self.recomputed(saved) * forward
        # A wave is its share of the step, and at least its largest image.
        largest = self.encoders.images.largest_in_wave(setting.choice.micro_batch, waves)
        wave = min(1, max(1 / waves, largest / (own.load.patches or 1)))
        exchange = self._exchange_seconds()
        round_trip = passes * min(1, setting.layout.pipeline / waves)  # of one micro-batch
        decoder_ends = max(wave * forward + passes, forward + round_trip) + exchange
        first_gradients = max(forward, wave * forward + round_trip + 2 * exchange)
        encoder_ends = max(first_gradients + backward, decoder_ends + exchange + wave * backward)
        ends = max(decoder_ends + decoder.optimizer, encoder_ends + own.reduce.seconds)
        return own.gather.seconds + ends

    def sent_bytes(self, decoder: dict[str, float], saved: int) -> dict[str, float]:
        """Return a step's bytes by kind of collective, for the rank that sends the most."""
        encoders, ranks = self.encoders, self.setting.workload.machine.world_size
        received, _, sent = self._features
        remote = 1 if encoders.is_apart else 1 - 1 / ranks
        of_encoder = Counter(all_to_all=round(sent * remote))
        for one, cost, times in self._phases(saved):
            of_encoder += one.sent_bytes(cost, times)
        of_decoder = Counter({kind: round(size) for kind, size in decoder.items()})
        if encoders.is_trained:  # a frozen model's features get no gradient
            of_decoder += Counter(all_to_all=round(received * remote / (1 + len(encoders.frozen))))
        if encoders.is_apart:
            return dict(of_encoder if of_encoder.total() > of_decoder.total() else of_decoder)
        return dict(of_decoder + of_encoder)


class VisionEstimate(NamedTuple):
    """The encoder's side of an estimate."""

    vision: Vision
    saved_patches: int
    decoder_peak: float  # the bytes of a decoder rank, in the decoder's passes

    @property
    def plan(self) -> VisionPlanConfig:
        encoders = self.vision.encoders
        if encoders.is_trained and encoders.plan.max_saved_patches == "auto":
            return replace(encoders.plan, max_saved_patches=self.saved_patches)
        return encoders.plan
