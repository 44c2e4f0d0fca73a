"""What belongs to a module, and that no parameter is silently left untrained."""

import collections
import copy
import dataclasses
import functools
import types

import numpy as np
import pytest

import toolkit as tk
from toolkit.nn import SGD, Linear, Module

pytestmark = pytest.mark.filterwarnings("error")
MESH = tk.Mesh({"dp": 2})
Named = collections.namedtuple("Named", ["first"])


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    first: object


def gain():
    return tk.tensor([1.0], requires_grad=True)


class Holder(Module):
    def __init__(self, **attributes):
        for name, value in attributes.items():
            setattr(self, name, value)


CONTAINERS = {
    "held.0": lambda item: [item],
    "held.1.0": lambda item: (3, (item,)),
    "held.a": lambda item: {"a": item},
    "held.2.0.b": lambda item: collections.OrderedDict({2: [{"b": item}]}),
    "held.0.0": lambda item: collections.deque([Named(item)]),
    "held.0.c": lambda item: collections.UserList([collections.ChainMap({}, {"c": item})]),
    "held.first": Record,
    "held.part": lambda item: types.SimpleNamespace(part=item),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_layers_and_parameters_in_containers(name):
    layer = Linear(2, 2)
    layers, gains = (Holder(held=CONTAINERS[name](each)) for each in (layer, gain()))
    assert list(layers.eval().state_dict()) == [f"{name}.weight", f"{name}.bias"] and not layer.training
    for model in (layers, gains):
        tk.parallelize(model.to(tk.float64), MESH, data="dp")
        assert {(each.dtype, each.mesh, each.requires_grad) for each in model.parameters()} == {
            (tk.float64, MESH, True)
        }
    assert [key for key, _ in gains.named_parameters()] == [name]


def test_a_layer_may_refer_back_to_its_model():
    model = Holder(part=Holder(gain=gain()), loop=[])
    model.part.others = {"model": model}
    model.loop.append(model.loop)
    assert list(model.eval().to(tk.float64).state_dict()) == ["part.gain"]
    assert "gain=[1]" in repr(model)


def test_long_containers_are_searched_only_if_they_start_like_state():
    class Word(tuple):
        def __iter__(self):
            read.append(self)
            return super().__iter__()

    read = []
    model = Holder(words={index: Word() for index in range(5000)}, gains=[None, *[gain()] * 1000, gain()])
    assert len(model.parameters()) == 2 and 0 < len(read) < 100


def test_two_tensors_with_one_name_are_refused():
    with pytest.raises(ValueError, match=r"two tensors have the name held.1"):
        Holder(held={1: gain(), "1": gain()}).state_dict()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gain() * 0.02, "held is the result of an op"),
        (lambda: [gain().astype(tk.float16)], "held.0 is the result of an op"),
        (lambda: {Linear(1, 1)}, "held is a set"),
        (lambda: [frozenset([gain()])], "held.0 is a frozenset"),
        (lambda: functools.partial(tk.ops.layer_norm, scale=gain()), "held is a partial"),
        (lambda: tk.recompute(Linear(1, 1).forward), "held is a method"),
        (lambda: np.array([Linear(1, 1)]), "held is a ndarray"),
    ],
)
def test_what_cannot_be_a_parameter_is_named(make, message):
    with pytest.warns(UserWarning, match=message):
        Holder(held=make()).parameters()


class Keeper(Module):
    def __init__(self):
        self.layer, self.history, self.last = Linear(2, 2), [], None
        self.average = tk.tensor([1.0, 1.0]) * 0
        self.marked = {self.layer}

    def forward(self, x):
        self.last = self.layer(x)
        self.input, self.detached, self.both, self.weight = x, self.last.detach(), (x, self.last), self.layer.weight
        self.history.append(self.last)
        self.average = self.average * 0.5 + self.last
        return self.last

    def loss(self, x):
        self.last_loss = self(x).sum()


@pytest.mark.parametrize("method", ["__call__", "forward", "loss"])
@pytest.mark.parametrize("mode", ["recorded", "no_grad", "frozen"])
def test_kept_results_are_not_state(method, mode):
    model, x = Keeper(), tk.tensor([1.0, 2.0], requires_grad=mode == "recorded")
    for each in model.parameters():
        each.requires_grad = mode != "frozen"
    run = tk.no_grad()(getattr(model, method)) if mode == "no_grad" else getattr(model, method)
    run(x)
    run(x)
    assert list(model.state_dict()) == ["average", "layer.weight", "layer.bias"] and len(model.parameters()) == 2
    fresh = Keeper()
    fresh.load_state_dict(model.state_dict())
    assert fresh.average.tolist() == model.average.tolist() != [0, 0]


def test_state_that_forward_makes_on_first_use():
    class Lazy(Module):
        def forward(self):
            self.gain, self.experts, self.mask = gain(), [Holder(count=tk.tensor([0]))], tk.tensor([1.0])
            self.register_buffer("seen", tk.tensor([0]))

    model = Lazy()
    model()
    model.late = tk.tensor([2.0]) * 2
    model.register_buffer("table", tk.tensor([1.0]), persistent=False)
    assert list(model.to("meta").state_dict()) == ["gain", "seen", "late", "experts.0.count"]
    assert model.mask.device == model.table.device == "meta"


class Tracker(Module):
    __slots__ = ("gains",)

    def __init__(self):
        self.gains, self.mean, self.count, self.bias = [gain()], None, 0, None

    def forward(self, x):
        self.gains = list(self.gains)
        self.mean = x if self.mean is None else (self.mean + x) / 2
        self.count += x * 0 + 1
        if not hasattr(self, "first"):
            self.first = x * 1

    def encode(self, x):
        self.code = x * 2

    def decode(self):
        return self.code / 2


def test_state_that_forward_starts_is_saved_and_reaches_a_new_model():
    model, fresh = Tracker(), Tracker().to(tk.float64)
    for value in (2.0, 4.0):
        model(tk.tensor([value]))
    model.encode(tk.tensor([5.0]))
    with pytest.raises(ValueError, match="unexpected bias"):
        fresh.load_state_dict(model.state_dict() | {"bias": [1.0]})
    assert fresh.mean is None
    fresh.load_state_dict(model.state_dict())
    found = {name: value.item() for name, value in fresh.state_dict().items()}
    assert found == {"gains.0": 1, "mean": 3, "count": 2, "first": 2, "code": 10}
    assert fresh.gains[0].dtype == tk.float64


class Coder(Module):
    def __init__(self):
        self.layer, self.hidden, self.shift = Linear(2, 2), None, 0
        self.make_table()

    def make_table(self):
        self.table = tk.tensor([1.0])

    def encode(self, x):
        self.hidden, self.input = self.layer(x), x
        self.layer.seen = [x, self.layer.weight]
        return self.hidden * 2

    @tk.no_grad()
    def sample(self, count):
        self.last = self.encode(tk.ones(count, 2))

    def calibrate(self, x):
        self.shift, self.scale, self.limit = x.mean(), x.max(), x.sum()

    def count(self, x):
        self.total = getattr(self, "total", 0) + x.sum()

    def add_head(self):
        self.head, self.gain = Linear(2, 1, bias=False), gain()

    @property
    def bound(self):
        return self.limit

    def forward(self, xs):
        return [(x - self.shift) * getattr(self, "scale", 1) for x in xs]


@pytest.mark.parametrize("wrap", [lambda method: method, tk.no_grad()], ids=["recorded", "no_grad"])
def test_any_method_may_keep_a_result(wrap):
    model, fresh = Coder(), Coder()
    for _ in range(2):
        wrap(model.encode)(tk.tensor([1.0, 2.0], requires_grad=True))
        model.sample(3)
    assert list(model.state_dict()) == ["table", "layer.weight", "layer.bias"] and len(model.parameters()) == 2
    fresh.load_state_dict(model.state_dict() | {"hidden": [1.0, 2.0]})  # as earlier versions saved it


def test_what_other_methods_set_up_or_update_is_saved():
    def attach(model):
        model.extra = tk.tensor([3.0])

    model, x = Coder(), tk.tensor([1.0, 2.0])
    model.calibrate(x), model.count(x), model.add_head(), attach(model)
    added = model.state_dict().keys() - Coder().state_dict().keys()
    assert added == {"shift", "scale", "limit", "total", "gain", "head.weight", "extra"}


def test_a_frozen_parameter_is_still_a_parameter():
    model = Linear(4, 4)
    model.bias.requires_grad = False
    model = tk.parallelize(copy.deepcopy(model).to(tk.float64), MESH, sharded_parameters="dp")
    found = [(each.dtype, each.placements, each.requires_grad) for each in model.parameters()]
    assert found == [(tk.float64, [tk.Shard(0)], True), (tk.float64, [tk.Shard(0)], False)]


@pytest.mark.parametrize("wrap", [lambda step: step, tk.to_static, tk.to_static(cuda_graph=True)])
@pytest.mark.parametrize("clears", [True, False])
def test_freezing_stops_training_and_thawing_starts_it(wrap, clears):
    model = Linear(1, 1)
    model.bias.requires_grad = False
    optimizer = SGD(model.parameters(), lr=1, momentum=0.5)
    assert "1.velocity" not in optimizer.state_dict()

    @wrap
    def step():
        if clears:
            model.zero_grad()
        model([1.0]).sum().backward()
        tk.nn.clip_grad_norm_(model.parameters(), 100)
        optimizer.step()

    for is_trained in (False, True, False, True):
        model.bias.requires_grad = is_trained
        for _ in range(3):
            before = model.bias.item()
            step()
            assert (model.bias.item() != before) == is_trained


def test_modes_of_sublayers_are_kept():
    class StaysInEvaluation(Module):
        def train(self, mode=True):
            return super().train(False)

    model = tk.nn.Transformer(tk.nn.TransformerConfig(vocabulary=8, context=4, width=8, heads=2))
    model.blocks[0].eval()
    model.extra = StaysInEvaluation()
    modes = [each.training for _, each in model.named_modules()]
    model.generate([[1]], 1)
    assert [each.training for _, each in model.named_modules()] == modes
    assert model.train().blocks[0].training and not model.extra.training


def stack():
    return Holder(layers=[Linear(2, 2), Linear(2, 2)])


def backward(model):
    model.zero_grad()
    model.layers[1](model.layers[0]([1.0, 2.0])).sum().backward()


@pytest.mark.parametrize("has_trained", [False, True])
@pytest.mark.parametrize("wrap", [lambda step: step, tk.to_static])
@pytest.mark.parametrize(
    ("replace", "problem"),
    [
        (lambda model: tk.parallelize(model, MESH, data="dp"), RuntimeError),
        (lambda model: model.to(tk.float64), RuntimeError),
        (lambda model: setattr(model.layers[0], "weight", Linear(2, 2).weight), UserWarning),
        (lambda model: model.layers.__setitem__(1, Linear(2, 2)), UserWarning),
    ],
)
def test_an_optimizer_whose_parameters_were_replaced_says_so(replace, problem, wrap, has_trained):
    model = stack()
    optimizer = SGD(model.parameters())
    step = wrap(lambda: (backward(model), optimizer.step()))
    if has_trained:
        step()
    replace(model)
    with pytest.raises(problem, match="no longer its model's"):
        step()


def test_an_optimizer_of_an_earlier_model_says_so():
    model = stack()
    optimizer = SGD(model.parameters())
    backward(other := stack())
    with pytest.warns(UserWarning, match="no parameter has a gradient"):
        optimizer.step()
    model = other
    with pytest.raises(RuntimeError, match="no longer its model's"):
        optimizer.step()


def test_unused_and_unowned_parameters_raise_no_alarm():
    model, loose = stack(), Linear(2, 2).parameters()
    optimizer = SGD([*Holder(model=model).parameters(), *loose, gain()])
    model.to(tk.float32)
    for _ in range(2):
        (model.layers[0]([1.0, 2.0]) @ loose[0] + loose[1]).sum().backward()
        before = model.layers[0].bias.tolist()
        optimizer.step()
        assert model.layers[0].bias.tolist() != before
