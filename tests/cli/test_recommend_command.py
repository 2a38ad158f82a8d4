"""`embedgpu recommend`: from tables of orders to lists."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from shop import aisles, on_day, orders

from embedgpu.recommend import Recommender

SMALL = "-dim 16 -epoch 8 -deterministic 1"


@pytest.fixture
def folder_of_days():
    """Each day in another format."""
    Path("orders").mkdir()
    Path("orders/README.md").write_text("Our orders.")
    for day, rows in orders().groupby("date"):
        if day.day % 3 == 0:
            rows.to_parquet(f"orders/{9 - day.day}.parquet")
        elif day.day % 3 == 1:
            rows.to_csv(f"orders/{9 - day.day}.csv.gz", index=False)
        else:
            rows.to_json(f"orders/{9 - day.day}.jsonl", orient="records", lines=True, date_format="iso")
    orders()[:0].to_csv("orders/holiday.csv", index=False)


@pytest.mark.parametrize(
    ("name", "read"), [("top.parquet", pd.read_parquet), ("top.csv.gz", pd.read_csv), ("top.tsv", pd.read_table)]
)
def test_a_folder_gives_every_users_list_as_the_whole_table_would(cli, device, folder_of_days, name, read):
    cli(f"recommend orders -output {name} -N 3 -device {device} {SMALL}")
    model = Recommender(dim=16, epoch=8, deterministic=True, device=device).fit(orders())
    (items, scores), lists = model.recommend(model.user_ids, N=3), read(name)
    assert lists.columns.tolist() == ["user", "item", "rank", "score"]
    assert (lists.user.tolist(), lists["rank"].tolist()) == (np.repeat(model.user_ids, 3).tolist(), [1, 2, 3] * 400)
    assert lists.item.tolist() == items.ravel().tolist()
    np.testing.assert_allclose(lists.score, scores.ravel(), atol=1e-6)


def test_the_nightly_job(cli):
    orders().to_csv("history.csv", index=False)
    on_day(8, [(900, "1-1"), (900, "1-2")]).to_csv("today.csv", index=False)
    pd.DataFrame({"sku": [f"1-{place}" for place in range(6)] + ["unsold"]}).to_csv("stock.csv", index=False)
    pd.DataFrame({"customer_id": [900], "sku": ["1-3"]}).to_csv("blocked.csv", index=False)
    cli(f"recommend history.csv -model shop {SMALL}")
    cli("recommend today.csv -update shop -items stock.csv -filterItems blocked.csv -output top.csv")
    assert set(pd.read_csv("top.csv").query("user == 900").item) == {"1-0", "1-4", "1-5"}
    cli("recommend -model shop.npz -neighbours 1 -N 2 -output similar.parquet")
    similar = pd.read_parquet("similar.parquet")
    assert len(similar) == 200 and (similar.item != similar.neighbour).all()
    assert (similar.item.str[0] == similar.neighbour.str[0]).all()
    on_day(9, [(900, "1-7")]).to_csv("tomorrow.csv", index=False)
    assert json.loads(cli("recommend -model shop -test tomorrow.csv -N 18").out)["hit_rate"] == 1


def test_lists_that_fail_lose_no_fit_and_leave_no_half_done_update(cli):
    orders().drop(columns="date").to_csv("orders.csv", index=False)
    Path("stock.csv").write_text("sku\nunsold\n")
    cli(f"recommend orders.csv -model shop -items stock.csv -output top.csv {SMALL}", expect=1)
    fitted = Path("shop.npz").read_bytes()
    cli("recommend orders.csv -update shop -items stock.csv -output top.csv", expect=1)
    assert Path("shop.npz").read_bytes() == fitted and not Path("top.csv").exists()


def test_its_own_settings_reach_the_model(cli):
    orders().to_csv("orders.csv", index=False)
    cli(f"recommend orders.csv -model shop -recency 0.3 -popularityBias -0.1 {SMALL}")
    assert Recommender.load("shop").settings.items() >= {"recency": 0.3, "popularity_bias": -0.1}.items()


def test_features_come_from_tables(cli):
    orders().to_csv("orders.csv", index=False)
    items = pd.DataFrame({"sku": [*orders().sku.unique(), "2-unsold"]})
    items.assign(aisle="a" + items.sku.str[0]).to_csv("items.csv", index=False)
    pd.DataFrame({"customer_id": np.arange(404), "town": [f"t{user % 5}" for user in range(404)]}).to_csv(
        "users.csv", index=False
    )
    cli(
        f"recommend orders.csv -itemFeatures items.csv -userFeatures users.csv -time none -N 21 -output top.csv {SMALL}"
    )
    lists = pd.read_csv("top.csv").query("user == 402").item
    assert aisles(lists) == {2} and "2-unsold" in set(lists)


def test_repeats_are_listed_where_the_data_has_them(cli):
    milk = [on_day(day, [(user, "milk") for user in range(400)]) for day in range(3)]
    pd.concat([orders(), *milk]).to_csv("orders.csv", index=False)
    cli(f"recommend orders.csv -model shop -N 1 -output top.csv {SMALL}")
    assert set(pd.read_csv("top.csv").item) == {"milk"}
    cli("recommend -model shop -repeats 0 -output top.csv")
    assert "milk" not in set(pd.read_csv("top.csv").item)


def test_ids_stay_text(cli):
    ids = ["=1+1", "007", 'a,"b"', "line\nbreak"]
    rows = [(f"@{user}", item) for user in range(8) for item in ids if ids.index(item) != user % 4]
    pd.DataFrame(rows, columns=["user", "item"]).to_csv("orders.csv", index=False)
    cli("recommend orders.csv -model shop -output top.csv")
    cli("recommend -model shop -output top.parquet")
    assert pd.read_parquet("top.parquet").item[:4].tolist() == ids
    assert pd.read_csv("top.csv", dtype=str).iloc[:4, :2].to_numpy().tolist() == [
        [f"'@{user}", item] for user, item in enumerate(["'=1+1", *ids[1:]])
    ]


def test_an_id_is_the_same_in_files_that_read_it_as_a_number_and_as_a_text():
    Path("orders").mkdir()
    Path("orders/a.csv").write_text("user,item\n1,7\n1,8\n")
    Path("orders/b.csv").write_text("user,item\n2,7\n2,A9\n")
    assert Recommender(epoch=1).fit("orders").item_ids.tolist() == ["7", "8", "A9"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "Give a table"),
        ("orders", "Nothing would be kept"),
        ("orders -output top.jsonl", ".parquet, .csv or .tsv"),
        ("orders -output orders/top.csv", "lies in the folder"),
        ("orders -model orders/shop", "lies in the folder"),
        ("stock.csv -output stock.csv", "stock.csv"),
        ("orders -update missing -output top.csv", "missing.npz"),
        ("orders -update shop -dim 8", "belong to a new fit"),
        ("orders -model new -N 5", "need -output"),
        ("-model shop -user who -output top.csv", "describe a table"),
        ("-model shop -items stock.csv -output top.csv", "starts with an id"),
        ("mixed -output top.csv", "differ in their columns"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(cli, folder_of_days, words, message):
    Recommender(dim=4, epoch=1).fit(orders()).save("shop")
    Path("stock.csv").write_text("1-1\n1-2\n")
    Path("mixed").mkdir()
    orders().to_csv("mixed/a.csv", index=False)
    orders().drop(columns="date").to_csv("mixed/b.csv", index=False)
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    assert message in cli(f"recommend {words}", expect=1).err
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == before


@pytest.mark.parametrize(("command", "model"), [("recommend", "shop.npz"), ("graph", "links.safetensors")])
def test_another_command_names_the_one_that_opens_the_file(cli, command, model):
    Path("pairs.csv").write_text("1,2\n2,3\n1,3\n")
    cli(f"{command} pairs.csv -header 0 -model {model} -epoch 1")
    assert f"with the command `{command}`" in cli(f"info {model}", expect=1).err
