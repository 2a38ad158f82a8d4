"""Our batches give what sentence-transformers' own do. The teacher is a tiny transformer with random weights."""

import numpy as np
import pytest
from pretrained import AWKWARD, SENTENCES, tiny_tokenizer

import embedgpu
from embedgpu.core.pooling import unit_rows
from embedgpu.distillation.teacher import Teacher

library = pytest.importorskip("sentence_transformers")
transformers = pytest.importorskip("transformers")
TEXTS = SENTENCES + AWKWARD


@pytest.fixture
def folder_of_teacher():
    vocabulary = tiny_tokenizer("uncased").get_vocab()
    transformers.BertTokenizerFast(vocab=vocabulary, model_max_length=30).save_pretrained("teacher")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    transformers.set_seed(0)
    config = transformers.BertConfig(vocab_size=len(vocabulary), initializer_range=0.5, **sizes)
    transformers.BertModel(config).save_pretrained("teacher")
    return "teacher"


@pytest.mark.parametrize("prompt", [None, "the lazy dogs: "])
def test_the_vectors_are_those_of_encode(folder_of_teacher, prompt, device):
    prompts = {"prompts": {"own": prompt}, "default_prompt_name": "own"} if prompt else {}
    model = library.SentenceTransformer(folder_of_teacher, device=device.replace("gpu", "cuda"), **prompts)
    teacher, texts = Teacher(model, device, shows_bar=False), [text.encode() for text in TEXTS]
    assert teacher._takes_our_batches(texts) == (prompt is None)
    np.testing.assert_allclose(unit_rows(teacher.embed(texts)), unit_rows(model.encode(TEXTS)), atol=0.01)


def test_sentence_transformers_loads_the_student(folder_of_teacher):
    model = embedgpu.distill(TEXTS, teacher=folder_of_teacher, device="cpu")
    model.save("student", format="model2vec")
    theirs = library.SentenceTransformer("student", device="cpu")
    np.testing.assert_allclose(theirs.encode(TEXTS), model.embed(TEXTS), atol=1e-4)
    theirs.save("again")
    np.testing.assert_allclose(embedgpu.load("again").embed(TEXTS), model.embed(TEXTS), atol=1e-4)
