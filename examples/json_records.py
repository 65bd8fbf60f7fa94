"""Revenue by country from JSON lines with nested lists, strings and missing values."""

import json
import random
import tempfile
from pathlib import Path

import awkward as ak
import dask_awkward as dak
import hist.dask

import distrag

rng = random.Random(0)


def order():
    items = [
        {"price": round(rng.uniform(1, 90), 2), "discount": rng.choice([None, None, 0.1, 0.25])}
        for _ in range(rng.randint(1, 6))
    ]
    return {"country": rng.choice(["Chile", "Ghana", "Japan"]), "items": items}


with tempfile.TemporaryDirectory() as folder, distrag.enable(fallback="raise"):
    for day in range(3):
        Path(folder, f"{day}.json").write_text("\n".join(json.dumps(order()) for _ in range(5000)))

    orders = dak.from_json(f"{folder}/*.json")
    items = orders["items"]
    total = ak.sum(items.price * (1 - ak.fill_none(items.discount, 0.0)), axis=1)
    revenue = hist.dask.Hist.new.StrCat([], growth=True).Double().fill(orders.country, weight=total)
    revenue, typical = distrag.compute(revenue, ak.mean(total[orders.country == "Japan"]))

for country in sorted(revenue.axes[0]):
    print(f"{country}: {revenue[country]:,.0f}")
print(f"mean order in Japan: {typical:.2f}")
