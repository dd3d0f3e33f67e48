"""The worker process that times a case in PyTorch, in one of three modes.

All use channels-last and a fused optimizer. `tuned` adds torch.compile, which for inference also
freezes the weights, folds the batch norms and packs the matrices. `graphs` adds CUDA graphs.
"""

import functools
from typing import Any

import jax
import numpy as np
import torch
import torch._inductor.config
from torch import Tensor, nn

from benchmarks.harness import Job, make_trial, serve_trials
from benchmarks.torch_reference import build_reference_model
from benchmarks.torch_reference.rankers import (
    Network,
    ReferenceDetector,
    ReferenceDetr,
    ReferenceRanker,
)
from benchmarks.workloads import Workload
from data_pipelines import images
from data_pipelines.inputs import Transform
from point_jax.detectors.factory import DetectorFactory
from point_jax.models.build import build_model
from point_jax.rankers.base import Ranker
from point_jax.rankers.point_settings import load_full_variables, parse_architecture
from point_jax.store.loading import load_stored_model

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
BURST_SIZE = 10 if ON_GPU else 1
IMAGES_PER_BATCH = 16 if ON_GPU else 1  # on a CPU, a single image fits in the caches


class TorchWorkload(Workload):
    def build_ranker(self) -> Ranker:
        model, transform = self._load_reference_model()
        info = load_stored_model(self.model).info
        ranker = ReferenceRanker(self._optimize_module(model), transform, info, IMAGES_PER_BATCH)
        if self.case.model == "bodies":
            detector = ReferenceDetector(
                self._optimize_module(ReferenceDetr().eval()), IMAGES_PER_BATCH
            )
            ranker.detectors.get_detector = lambda *_: detector  # type: ignore[method-assign, assignment]
        else:  # both workers run YuNet in OpenCV
            ranker.detectors = DetectorFactory([self.detector] if self.detector else [])
        return ranker

    def build_infer_job(self) -> Job:
        model, transform = self._load_reference_model()
        network = self._optimize_module(model)
        inputs = _move_to_device(self.build_batch(transform)[:2])
        run_trial = make_trial(lambda: network(*inputs), _synchronize_device, BURST_SIZE)
        return Job(run_trial, network(*inputs).ravel().tolist())

    def build_step_job(self) -> Job:
        model, transform = self._load_reference_model()
        network = self._optimize_module(model.train())
        *inputs, _, labels = _move_to_device(self.build_batch(transform))
        config = self.config.train
        trainable_parameters = [
            parameter for parameter in model.parameters() if parameter.requires_grad
        ]
        sgd = functools.partial(torch.optim.SGD, momentum=config.momentum)
        optimizer_class: Any = sgd if config.optimizer == "sgd" else torch.optim.AdamW
        optimizer = optimizer_class(
            trainable_parameters, config.learning_rate, weight_decay=config.weight_decay, fused=True
        )
        losses = []

        def run_step() -> None:
            optimizer.zero_grad()
            loss = _compute_loss(config.loss, network(*inputs), labels)
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())

        run_trial = make_trial(run_step, _synchronize_device, BURST_SIZE)
        return Job(run_trial, [] if self.config.model.dropout else [losses[0].item()])

    def _load_reference_model(self) -> tuple[nn.Module, Transform]:
        stored = load_stored_model(self.model)
        architecture = parse_architecture(stored.info.settings)
        transform = build_model(architecture).features.transform(stored.info.box_kind)
        image, _ = transform(images.decode_image(self.make_record()), np.array([[0.0, 0, 9, 9]]))
        variables = load_full_variables(architecture, stored.arrays)
        return build_reference_model(architecture.features, variables, image), transform

    def _optimize_module(self, module: nn.Module) -> Network:
        module.to(DEVICE, memory_format=torch.channels_last)  # type: ignore[call-overload]
        torch._inductor.config.freezing = not module.training
        mode = "reduce-overhead" if self.spec.mode == "graphs" else None
        network = module if self.spec.mode == "eager" else torch.compile(module, mode=mode)

        def run_network(*inputs: Any) -> Tensor:
            torch.compiler.cudagraph_mark_step_begin()
            with (
                torch.set_grad_enabled(module.training),
                torch.autocast(DEVICE, torch.bfloat16, enabled=self.spec.dtype == "bfloat16"),
            ):
                return network(*_move_to_device(inputs))

        return run_network


def _compute_loss(name: str, logits: Tensor, labels: Tensor) -> Tensor:
    if name == "per_image":
        return nn.functional.cross_entropy(logits.diff()[..., 0], labels.float())
    return nn.functional.cross_entropy(logits.flatten(0, 1), labels.ravel().long())


def _move_to_device(arrays: Any) -> Any:
    return jax.tree.map(lambda array: torch.as_tensor(array, device=DEVICE), arrays)


def _synchronize_device(_: object) -> None:
    if ON_GPU:
        torch.cuda.synchronize()


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")  # JAX only reads the weights
    torch.backends.cudnn.benchmark = True
    serve_trials(lambda spec: getattr(TorchWorkload(spec), f"build_{spec.case.kind}_job")())
