"""A Python function with a loop, run inside the kernel: the positions of planets, from Kepler's equation."""

import math

import awkward as ak
import dask_awkward as dak
import numpy as np

import distrag


@distrag.udf
def eccentric_anomaly(mean_anomaly, eccentricity):
    angle = math.pi
    for _ in range(50):
        step = (angle - eccentricity * math.sin(angle) - mean_anomaly) / (1 - eccentricity * math.cos(angle))
        angle -= step
        if abs(step) < 1e-12:
            break
    return angle


rng = np.random.default_rng(0)
counts = rng.poisson(3, 100_000)
columns = {"phase": rng.uniform(0, 2 * np.pi, counts.sum()), "eccentricity": rng.beta(0.9, 3, counts.sum())}
planets = dak.from_awkward(ak.unflatten(ak.zip(columns), counts), 4)

with distrag.enable(fallback="raise"):
    angle = eccentric_anomaly(planets.phase, planets.eccentricity)
    distance = 1 - planets.eccentricity * np.cos(angle)
    residual = abs(angle - planets.eccentricity * np.sin(angle) - planets.phase)
    close, worst = distrag.compute(ak.sum(ak.any(distance < 0.5, axis=1)), ak.max(residual))

print(f"{close} systems have a planet within half of its semi-major axis")
print(f"largest residual: {worst:.0e}")
