"""Calls the C++ modules through the public API, and digests the results.

As a program, it uses the modules in the folder that it is given, and prints the digests.
"""

import hashlib
import importlib.util
import json
import sys

import numpy as np

MODULES = {"_search": "labelsets", "_catalogue": "labelsets/learned", "_neighbors": "regression"}
"""The package of each module, as in CMakeLists.txt."""


def label_results(ct, score):
    from conformal_torch.core.columns import AnswerOptions, records

    rng = np.random.default_rng(0)
    labels = (rng.random((12, 37)) < 0.1)[rng.integers(12, size=250)] ^ (rng.random((250, 37)) < 0.01)
    logits = np.round(3.0 * labels - 4 + rng.normal(size=labels.shape)).astype(np.float32)  # Rounded, so that they tie.
    score.fit(preds=logits[:100], target=labels[:100], train_target=labels[100:170])
    predictor = ct.ConformalPredictor(score).calibrate(logits[170:230], labels[170:230])
    for sets in (predictor.predict(logits[230:]), predictor.predict(logits[:0])):
        for algorithm in ("auto", "ecp", "caecp", "pbecp"):
            members = sets.members(30, algorithm, workers=2)
            yield [members.indices(row) for row in range(len(sets))]
        yield records(sets.columns(AnswerOptions(list(map(str, range(37))), explain=True)))
        for fields in (sets.count(), sets.label_p_values(), sets.label_probabilities(40)):
            yield [field.tolist() for field in fields]
    large = score.region(logits[:1].astype(np.float64), score.lowest(logits[:1]) + 25)
    yield large.size(max_steps=1).log_size.tolist(), large.members(9000).indices(0)


def regression_results(ct, n_features):
    rng = np.random.default_rng(0)
    features, target, preds = rng.normal(size=(2100, n_features)), rng.normal(size=(2100, 3)), np.zeros((2100, 3))
    score = ct.EllipsoidScore(ct.LocalCovariance(neighbors=20))
    score.fit(preds=preds[33:], target=target[33:], features=features[33:])
    for truth in (target[:33], target[:33].astype(np.float32)):
        yield score.score(preds[:33], truth, features=features[:33]).tolist()
        yield score.region(preds[:33], 3.0, features=features[:33]).contains(truth).tolist()


def digests():
    import conformal_torch as ct

    results = {
        "default score": label_results(ct, ct.InteractionScore()),
        "a power": label_results(ct, ct.InteractionScore(phi=1.5, weight=30.0)),
        "learned score": label_results(ct, ct.LearnedInteractionScore()),
        **{f"{count} features": regression_results(ct, count) for count in (2, 21, 131)},
    }
    return {name: [hashlib.sha1(repr(each).encode()).hexdigest() for each in found] for name, found in results.items()}


if __name__ == "__main__":
    for module, package in MODULES.items():
        name = f"conformal_torch.{package.replace('/', '.')}.{module}"
        spec = importlib.util.spec_from_file_location(name, f"{sys.argv[1]}/{module}.so")
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    print(json.dumps(digests()))
