import doctest
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.autograd import gradcheck, gradgradcheck

import speckle_runner as sr
from speckle_runner import differentiable as sd
from speckle_runner.models.multilook import MultilookProblem
from speckle_runner.models.multilook.likelihood import Likelihood
from speckle_runner.operators.sensing import BlockGrid

REAL, COMPLEX = torch.float64, torch.complex128
# For each operator on 6 pixels: its constructor, and the shape and the dtype of its tensor.
OPERATORS = {
    "real": (sd.MatrixOperator, (4, 6), REAL),
    "complex": (sd.MatrixOperator, (4, 6), COMPLEX),
    "per_look": (sd.MatrixOperator, (2, 4, 6), REAL),
    "aperture": (sd.Aperture, (2, 3), REAL),
    "aperture_per_look": (sd.Aperture, (2, 2, 3), COMPLEX),
    "fourier": (lambda signs: sd.RandomFourier(signs, torch.tensor([0, 2, 3, 6])), (6,), REAL),
}
check_gradient = partial(gradcheck, fast_mode=True, atol=1e-7, rtol=1e-5)


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


def draw_normal(*shape, dtype=REAL):
    return torch.randn(shape, dtype=dtype).requires_grad_()


def draw_positive(*shape):
    return (0.5 + torch.rand(shape, dtype=REAL)).requires_grad_()


def make_operator_arguments(name):
    build_operator, shape, dtype = OPERATORS[name]
    tensor = draw_normal(*shape, dtype=dtype)
    return build_operator, tensor, build_operator(tensor)


@pytest.mark.parametrize("name", OPERATORS)
def test_operator_passes_gradcheck(name):
    build_operator, tensor, operator = make_operator_arguments(name)
    x, y = (draw_normal(3, 2, length, dtype=COMPLEX) for length in (operator.n, operator.m))
    assert check_gradient(lambda a, x: build_operator(a).apply(x), (tensor, x))
    assert check_gradient(lambda a, y: build_operator(a).adjoint(y), (tensor, y))


@pytest.mark.parametrize("method", ["apply", "adjoint"])
def test_convolution_passes_gradcheck(method):
    def convolve(kernel, x):
        return getattr(sd.Convolution(kernel, (4, 5)), method)(x)

    assert check_gradient(convolve, (draw_positive(3, 2), draw_normal(2, 4, 5)))


@pytest.mark.parametrize("name", OPERATORS)
def test_multilook_nll_passes_gradcheck_twice(name):
    build_operator, tensor, operator = make_operator_arguments(name)
    y = draw_normal(3, 2, operator.m, dtype=COMPLEX if operator.dtype.is_complex else REAL)

    def compute_nll(a, x, y, sigma_w, sigma_z):
        return sd.compute_multilook_nll(x, y, build_operator(a), sigma_w=sigma_w, sigma_z=sigma_z)

    arguments = (tensor, draw_positive(3, 6), y, draw_positive(), draw_positive())
    assert check_gradient(compute_nll, arguments)
    assert gradgradcheck(compute_nll, arguments, fast_mode=True)


def test_multilook_nll_and_its_gradient_equal_equations_2_and_3():
    m, n, look_count, sigma_w = 70, 90, 5, 0.7  # B has two panels, and is factorised recursively.
    a, x = draw_normal(m, n), draw_positive(n)
    y = sd.simulate_looks(draw_positive(n), sd.MatrixOperator(a), look_count).detach()
    cost = sd.compute_multilook_nll(x, y, sd.MatrixOperator(a), sigma_w=sigma_w)
    x_gradient, a_gradient = torch.autograd.grad(cost, (x, a))

    inverse = torch.linalg.inv(a @ torch.diag(x**2) @ a.T)
    equation_2 = -inverse.logdet() + (y @ inverse * y).sum() / (look_count * sigma_w**2)
    powers = (y @ inverse @ a).square().sum(0) / (look_count * sigma_w**2)
    equation_3 = 2 * x * ((a.T @ inverse @ a).diag() - powers)
    torch.testing.assert_close(cost, equation_2 + m * np.log(sigma_w**2))
    torch.testing.assert_close(x_gradient, equation_3, rtol=1e-9, atol=1e-9)
    torch.testing.assert_close(a_gradient, torch.autograd.grad(equation_2, a)[0])


def test_multilook_gradient_equals_that_of_the_solvers():
    operator, x = sd.MatrixOperator(torch.randn(8, 16)), torch.rand(4, 16).add(0.5).requires_grad_()
    y = sd.simulate_looks(x.detach(), operator, 6, sigma_z=0.3, is_complex=True)
    sd.compute_multilook_nll(x, y, operator, sigma_z=0.3).sum().backward()
    reduced = MultilookProblem(y, operator, BlockGrid((8, 8), 4), 0.3).reduced
    d, q, _ = Likelihood(reduced).terms((x.detach() / reduced.unit).square())
    torch.testing.assert_close(x.grad, 2 * x * (d - q) / reduced.unit**2, rtol=1e-3, atol=1e-4)


def test_multilook_nll_broadcasts_batch_axes():
    operator, x, y = sd.RandomFourier.from_seed(4, 6), draw_positive(3, 1, 6), draw_normal(2, 5, 4)
    expected = [[sd.compute_multilook_nll(a[0], b, operator).item() for b in y] for a in x]
    np.testing.assert_allclose(sd.compute_multilook_nll(x, y, operator).detach(), expected)


@pytest.mark.parametrize("zero_count", [1, 5])
def test_singular_covariance_is_rejected(zero_count):
    aperture = sd.Aperture((torch.arange(16) >= zero_count).float().view(4, 4))
    x = torch.rand(16) + 0.5
    y = sd.simulate_looks(x, aperture, 3)
    with pytest.raises(sr.InputError, match="set sigma_z"):
        sd.compute_multilook_nll(x, y, aperture)
    assert sd.compute_multilook_nll(x, y, aperture, sigma_z=1e-3).isfinite()


def test_gamma_nll_is_the_log_density_and_passes_gradcheck():
    u, f, looks = draw_positive(2, 3, 4), draw_positive(3, 4), draw_positive(2, 1, 1)
    expected = -torch.distributions.Gamma(looks, looks / u).log_prob(f)
    torch.testing.assert_close(sd.compute_gamma_nll(u, f, looks), expected)
    mask = torch.eye(3, 4) > 0

    def compute_masked_nll(u, f, looks):
        return sd.compute_gamma_nll(u, f.masked_fill(mask, torch.nan), looks)

    torch.testing.assert_close(compute_masked_nll(u, f, looks), expected * ~mask)
    assert check_gradient(compute_masked_nll, (u, f, looks))
    assert gradgradcheck(compute_masked_nll, (u, f, looks), fast_mode=True)


@pytest.mark.parametrize("name", OPERATORS)
def test_simulated_looks_pass_gradcheck(name):
    build_operator, tensor, _ = make_operator_arguments(name)

    def simulate(a, x, sigma_w, sigma_z):
        torch.default_generator.manual_seed(1)
        return sd.simulate_looks(
            x, build_operator(a), 2, sigma_w=sigma_w, sigma_z=sigma_z, alpha=0.5
        )

    assert check_gradient(simulate, (tensor, draw_positive(3, 6), draw_positive(), draw_positive()))


@pytest.mark.parametrize("is_complex", [False, True])
def test_simulated_looks_have_the_model_covariance(is_complex):
    a, x = torch.randn(2, 3), torch.tensor([0.5, 1.0, 2.0])
    options = {"sigma_w": 0.5, "sigma_z": 0.7, "alpha": 0.6, "is_complex": is_complex}
    y = sd.simulate_looks(x.expand(40_000, 3), sd.MatrixOperator(a), 2, **options).flatten(1)
    signal = torch.kron(torch.tensor([[1, 0.6], [0.6, 1]]), 0.25 * (a * x**2) @ a.T)
    expected = (signal + 0.49 * torch.eye(4)).to(y.dtype)
    assert (y.T @ y.conj() / len(y) - expected).norm() < 0.03 * expected.norm()


def test_simulated_intensity_passes_gradcheck_and_has_unbiased_looks_gradient():
    def simulate(u):
        torch.default_generator.manual_seed(1)
        return sd.simulate_intensity(u, 2.5)

    assert check_gradient(simulate, (draw_positive(2, 3, 4),))
    looks = torch.tensor(2.0, requires_grad=True)
    variance = sd.simulate_intensity(torch.ones(200_000), looks).var()
    variance.backward()
    np.testing.assert_allclose([variance.item(), looks.grad], [1 / 2, -1 / 4], rtol=0.03)


@pytest.mark.parametrize("has_gaps", [False, True])
def test_despeckler_passes_gradcheck(has_gaps):
    module, shape = sd.DespecklerModule().double(), (9, 11) if has_gaps else (8, 8)
    mask = (torch.arange(shape[1]) < 4) & has_gaps

    def despeckle(f, looks, correlation, bias):
        arguments = (f.masked_fill(mask, torch.nan), looks, (correlation / 4, 0.0))
        return torch.func.functional_call(module, {"network.unet.head.bias": bias}, arguments)

    bias = module.requires_grad_(False).network.unet.head.bias.clone().requires_grad_()
    arguments = (draw_positive(2, *shape), draw_positive(2, 1, 1), draw_positive(), bias)
    # `gradcheck` would take minutes to report a NaN, since it then computes the whole Jacobian.
    gradients = torch.autograd.grad(despeckle(*arguments).sum(), arguments)
    assert all(gradient.isfinite().all() for gradient in gradients)
    assert gradcheck(despeckle, arguments, fast_mode=True, eps=1e-7, atol=1e-6, rtol=1e-4)


def test_despeckler_treats_batch_items_independently_and_accepts_zeros():
    module, f = sd.DespecklerModule(), sd.simulate_intensity(torch.ones(2, 2, 16, 16), 3)
    f[0] *= 1e-6
    f[1, 0, :3] = 0
    looks = torch.tensor([3.0, 9.0]).view(2, 1, 1, 1)
    batch = module(f.requires_grad_(), looks)
    for index in np.ndindex(2, 2):
        expected = module(f[index], looks[index[0]].item())
        torch.testing.assert_close(batch[index], expected, rtol=1e-3, atol=0)
    assert torch.autograd.grad(batch.sum(), f)[0].isfinite().all()


def test_despeckler_has_its_own_weights_which_a_solver_accepts(image):
    f = sd.simulate_intensity(torch.from_numpy(image[:32, :32] + 0.1).float(), 4)
    despeckle = partial(sr.despeckle, f, domain="intensity", looks=4)
    before, module = despeckle(), sd.DespecklerModule()
    assert (module(f, 4) / before).log().abs().mean() < 0.03
    save_file(module.network.state_dict(), "copy.safetensors")
    with torch.no_grad():
        module.network.unet.tail.bias += 1
    torch.testing.assert_close(despeckle(), before)
    torch.testing.assert_close(despeckle(sr.Learned(weights="copy.safetensors")), before)


@pytest.mark.parametrize("input_dtype", [torch.float32, torch.bfloat16])
def test_gradients_under_autocast_are_close_to_those_in_float32(input_dtype):
    module, kernel = sd.DespecklerModule(), torch.rand(3, 3)
    operators = sd.MatrixOperator(torch.randn(9, 64)), sd.RandomFourier.from_seed(9, 64)
    operators += (sd.Aperture(torch.rand(8, 8) + 0.5),)
    scene = (torch.rand(2, 8, 8) + 0.5).to(input_dtype).requires_grad_()

    def compute_losses(u):
        torch.default_generator.manual_seed(1)
        blur, x = sd.Convolution(kernel, (8, 8)), u.flatten(-2)
        yield module(sd.simulate_intensity(u, 4), 4)
        yield sd.compute_gamma_nll(blur.adjoint(blur.apply(u)), torch.ones(8, 8), 4)
        for operator in operators:
            yield sd.compute_multilook_nll(x, sd.simulate_looks(x.flip(0), operator, 3), operator)
            yield operator.adjoint(x[:, None, : operator.m]).abs().square()

    expected = list(compute_losses(scene.float()))
    with torch.autocast("cpu", torch.bfloat16):
        actual = list(compute_losses(scene))
    for losses in zip(actual, expected, strict=True):
        assert losses[0].dtype == torch.float32
        gradient, reference = (
            torch.autograd.grad(loss.sum(), scene, retain_graph=True)[0].float() for loss in losses
        )
        assert (gradient - reference).norm() < 0.15 * reference.norm()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda a, x: sd.simulate_looks(x.view(2, 3), a, 2), "flatten"),
        (lambda a, x: sd.simulate_looks(x, a.matrix, 2), r"MatrixOperator\(A\)"),
        (lambda a, x: sd.simulate_looks(x, a, 3), "each of 2 looks"),
        (lambda a, x: sd.compute_multilook_nll(x, torch.ones(2, 5), a), r"L, 4\)"),
        (lambda a, x: sd.compute_gamma_nll(x.numpy(), x, 1), "u must be a real tensor"),
        (lambda a, x: sd.simulate_intensity(x, 0), "looks=0"),
    ],
)
def test_invalid_arguments_are_rejected(call, cause):
    with pytest.raises(sr.InputError, match=cause):
        call(sd.MatrixOperator(torch.randn(2, 4, 6)), torch.ones(6))


@pytest.mark.parametrize("module", [sd.despeckler, sd.likelihoods, sd.simulation])
def test_docstring_examples_run(module):
    result = doctest.testmod(module, verbose=False)
    assert result.attempted > result.failed == 0
