import torch

from meshmoe.models.kernels.counter_rng import normal, random_bits
from meshmoe.models.layers.module import ParameterSpec
from meshmoe.models.layers.parameters import initialise_shard, parameter_specs
from tests.models.helpers import small_model


def draw(local_shape, offsets, name="w", seed=0):
    local, spec = torch.empty(local_shape), ParameterSpec(("expert", "width", "hidden"))
    initialise_shard(local, name, spec, shape=(6, 300, 301), offsets=offsets, seed=seed, std=0.5)
    return local


def test_generator_is_splitmix64():
    def plain(key, counter):
        z = (key + (counter + 1) * 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    counters = [0, 1, 2**40]
    for key in (0, 2**64 - 5):
        bits = random_bits(key, torch.tensor(counters)).tolist()
        assert [value % 2**64 for value in bits] == [plain(key, n) for n in counters]


def test_values_are_normal():
    values = normal(7, torch.arange(400_000))
    assert abs(values.mean()) < 0.005
    assert abs(values.std() - 1) < 0.005
    assert abs((values.abs() > 1.96).double().mean() - 0.05) < 0.002


def test_any_slice_equals_that_part_of_the_whole():
    full = draw((6, 300, 301), (0, 0, 0))
    assert abs(full.std() - 0.5) < 0.005
    assert torch.equal(draw((2, 300, 301), (3, 0, 0)), full[3:5])
    assert torch.equal(draw((1, 7, 5), (5, 290, 13)), full[5:, 290:297, 13:18])


def test_names_and_all_bits_of_the_seed_matter():
    box = (1, 4, 4), (0, 0, 0)
    draws = [draw(*box), draw(*box, name="v"), draw(*box, seed=1), draw(*box, seed=2**32)]
    assert len({float(values.sum()) for values in draws}) == 4


def test_every_parameter_declares_its_axes():
    model = small_model()
    ranks = {name: len(spec.axes) for name, spec in parameter_specs(model).items()}
    assert ranks == {name: weight.ndim for name, weight in model.named_parameters()}
