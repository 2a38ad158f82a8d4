"""The public data sets: where they are, whose they are, and on what terms."""

from collections.abc import Callable
from typing import NamedTuple

from embedgpu.config.specs import suggestion
from embedgpu.datasets import recipes
from embedgpu.errors import SettingsError


class Dataset(NamedTuple):
    name: str
    title: str
    address: str
    members: tuple[str, ...]
    recipe: Callable[[recipes.Members], recipes.Splits]
    credit: str
    terms: str
    conversion: str
    train_flags: str


_AG_NEWS = Dataset(
    name="ag_news",
    title="AG News",
    address="https://dl.fbaipublicfiles.com/starspace/ag_news_csv.tar.gz",
    members=tuple(recipes.AG_NEWS_FILES.values()),
    recipe=recipes.ag_news,
    credit="Antonio Gulli gathered the articles and their categories (ComeToMyHead). Zhang, Zhao and LeCun made the "
    "benchmark: Character-level Convolutional Networks for Text Classification, NIPS 2015.",
    terms="For research and other non-commercial use. No right to redistribute is granted.",
    conversion="As in StarSpace's example: the class (1 World, 2 Sports, 3 Business, 4 Sci/Tech) is the label, and the "
    "title and description follow in lower case, with punctuation set apart.",
    train_flags="-initRandSd 0.01 -adagrad false -lr 0.01 -epoch 5 -dim 10 -negSearchLimit 5 -similarity dot",
)
_FB15K = Dataset(
    name="fb15k",
    title="FB15k",
    address="https://dl.fbaipublicfiles.com/starspace/fb15k.tgz",
    members=tuple(recipes.FB15K_FILES.values()),
    recipe=recipes.fb15k,
    credit="The facts are by Freebase's contributors. Bordes, Usunier, Garcia-Duran, Weston and Yakhnenko made the "
    "benchmark: Translating Embeddings for Modeling Multi-relational Data, NIPS 2013.",
    terms="Freebase's data was published under CC BY 2.5, which requires attribution.",
    conversion="As in StarSpace's example: a triple gives two lines, one that predicts its tail and one that predicts "
    "its head from the reversed relation. The published split is kept.",
    train_flags="-adagrad false -margin 0.05 -lr 0.1 -epoch 10 -dim 50 -maxNegSamples 50 -negSearchLimit 50 "
    "-similarity dot",
)
_LASTFM = Dataset(
    name="lastfm",
    title="Last.fm (HetRec 2011)",
    address="https://files.grouplens.org/datasets/hetrec2011/hetrec2011-lastfm-2k.zip",
    members=(recipes.LASTFM_FILE,),
    recipe=recipes.lastfm,
    credit="Fernández-Tobías, Cantador and Bellogín (Universidad Autónoma de Madrid) built it from the listening logs "
    "of Last.fm (http://www.lastfm.com). Cite Cantador, Brusilovsky and Kuflik, HetRec 2011.",
    terms="For non-commercial use. No right to redistribute is granted.",
    conversion="As in StarSpace's example, except that the header is no example: a line holds one user's artists, each "
    f"as A and its number. The first {recipes.LASTFM_TRAINING_USERS:,} users are for training.",
    train_flags="-trainMode 1 -label A -initRandSd 0.01 -lr 0.01 -epoch 100 -dim 100 -maxNegSamples 100 "
    "-negSearchLimit 100",
)
_COOKING = Dataset(
    name="cooking",
    title="Cooking Stack Exchange",
    address="https://dl.fbaipublicfiles.com/fasttext/data/cooking.stackexchange.tar.gz",
    members=(recipes.COOKING_FILE,),
    recipe=recipes.cooking,
    credit="The users of https://cooking.stackexchange.com wrote and tagged the questions. Facebook's fastText team "
    "packaged them.",
    terms="CC BY-SA 3.0, which requires attribution and the same licence for what you derive and share.",
    conversion="As in fastText's tutorial: lower case, with punctuation set apart. The first "
    f"{recipes.COOKING_TRAINING_LINES:,} questions are for training.",
    train_flags="-lr 0.05 -epoch 25",
)
DATASETS = {dataset.name: dataset for dataset in (_AG_NEWS, _FB15K, _LASTFM, _COOKING)}


def find_dataset(name: str) -> Dataset:
    if name not in DATASETS:
        raise SettingsError(f"Unknown data set {name!r}; there are {', '.join(DATASETS)}.{suggestion(name, DATASETS)}")
    return DATASETS[name]
