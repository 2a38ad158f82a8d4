// What a token of a query stands for: its row and its character n-grams. Each function is the work of one thread.
// `Reading` in embedgpu/core/encoder.py explains the fields, and the macros of the same names.
#pragma once
#include "tokens.cuh"

constexpr u32 BUCKETS = BUCKET ? BUCKET : 1;

struct Reading {
    Lookup lookup;
    const u8* marks;
    int prefix_size;
    int word_count;
    int first_bucket;
    int end_row;
    int start_row;
    const int* bucket_places;
    int intercept;
};

// -1 for the bucket -1, and for one that was pruned.
__device__ inline int row_of_bucket(int bucket, Reading reading) {
    const int place = PRUNED && bucket >= 0 ? __ldg(reading.bucket_places + bucket) - 1 : bucket;
    return place < 0 ? -1 : reading.first_bucket + place;
}

struct Meaning {
    int row = -1;
    bool is_word = false;  // It takes part in word n-grams.
    bool has_subwords = false;
};

__device__ inline Meaning meaning_of(Token token, Reading reading) {
    int row = token.find(reading.lookup);
    const int label = row - reading.word_count;
    bool is_word = true;
    if (label >= 0 && UNIT_WORDS)  // fastText's table has no rows for labels, so a label's id leads to a bucket.
        row = label < BUCKET ? reading.first_bucket + label : -1;
    else if (label >= 0 && (LITERAL || FASTTEXT))
        row = -1, is_word = LITERAL;
    else if (!UNIT_WORDS && !LITERAL && !(FASTTEXT && row >= 0))
        is_word = !token.starts_with(reading.marks + END_TOKEN_SIZE, reading.prefix_size);
    return {row, is_word, MAXN && is_word && (FASTTEXT ? !token.is_end() : row < reading.word_count)};
}

// The bucket of the n-gram that starts at byte `first` of <word>, or -1 if there is none.
__device__ inline int character_ngram(const u8* word, i64 word_size, i64 first, int characters) {
    const i64 size = word_size + 2;
    const auto byte = [&](i64 place) -> u8 { return place == 0 ? '<' : place == size - 1 ? '>' : word[place - 1]; };
    const auto is_inside_character = [&](i64 place) { return place < size && (byte(place) & 0xC0) == 0x80; };
    if (is_inside_character(first)) return -1;
    u32 state = FNV_START;
    i64 place = first;
    for (int i = 0; i < characters; ++i) {
        if (place >= size) return -1;
        do state = hashed(state, byte(place++));
        while (is_inside_character(place));
    }
    return characters == 1 && (first == 0 || place == size) ? -1 : state % BUCKETS;
}
