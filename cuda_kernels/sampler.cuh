// Drawing pairs and negatives as spans of the token array. Only this file knows how each train mode draws.
// embedgpu/planning/sampling.py is its twin, makes the same draws, and describes the fields.
#pragma once
#include "random.cuh"

struct Corpus {
    const int* tokens;
    const float* weights;  // Null if all are 1.
    const i64* bag_starts;
    const i64* line_starts;
    const float* line_weights;  // Null if all are 1.
    i64 lines;
};

// embedgpu/planning/lexicon.py describes the fields of these three.
struct ItemFeatures {
    const i64* starts;
    const int* rows;  // Null if there are none.
    const float* weights;
};

struct Network {
    const i64* starts;
    const int* neighbours;
    const float* shares;  // Null if all edges weigh the same.
    int longest_walk;
};

struct Lexicon {
    const i64* subword_starts;
    const int* subwords;
    int expanded;
    const u32* discards;
    const i64* noise;
    const float* corrections;  // Null without -popularity.
    const i64* path_starts;
    const int* paths;
    int first_output;
    int outputs;
    const float* targets;
    ItemFeatures item_features;
    Network network;
};

struct Sampler {
    Corpus corpus;
    Lexicon lexicon;
    const i64* word_starts;
    const int* word_index;
    i64 pairs;
    i64 words;
    int mode;
    int objective;
    bool every_output;
    bool every_label;
    bool every_item;
    bool draws_outputs;
    bool label_doc;
    bool histories;
    float recency;
    int window;
    float word_weight;
    int tile_size;
    int negatives;
    i64 pair_tiles;
    i64 word_tiles;
    u64 seed;
};

constexpr int INDEX_STEP = 16;
constexpr int RECENT_ITEMS = 64, NEXT_ITEMS = 8, NEWCOMER_ODDS = 8;
constexpr i64 CERTAIN = 1 << 24;
enum Objective { STARSPACE, SUPERVISED, SKIPGRAM, CBOW };
// The training kernel fixes the objective as it is compiled, and so carries no code for the others.
#ifndef OBJECTIVE
#define OBJECTIVE sampler.objective
#endif
enum Stream { ORDER, EXAMPLES, NEGATIVE_DRAWS, ROTATION };

// Two spans of the token array, read as one. A negative position p stands for row -1 - p itself.
struct Bag {
    i64 start;
    int first_size;
    int gap;
    int size;
    u32 dropout_key;

    __device__ i64 position(int place) const { return start + place + (place < first_size ? 0 : gap); }

    // One of `count` equal stretches. Dropout keeps the same features in it as in the whole.
    __device__ Bag portion(int number, int count) const {
        const int first = i64(size) * number / count, stop = i64(size) * (number + 1) / count;
        return count == 1 ? *this
                          : Bag{start + first, first_size - first, gap, stop - first, dropout_key + first * PLACE_STEP};
    }
};

__device__ inline Bag spans(i64 start, i64 stop, i64 resume, i64 end) {
    return {start, int(stop - start), int(resume - stop), int(stop - start + end - resume), 0};
}

__device__ inline Bag span(i64 start, i64 stop) { return spans(start, stop, stop, stop); }

__device__ inline Bag row_bag(i64 row) { return span(-1 - row, -row); }

struct Example {
    Bag left, right;
    float weight;
};

// Where a tile stands in the run.
struct TilePlace {
    i64 epoch;
    i64 place;  // Among the epoch's tiles of its kind.
    bool of_words;
    u64 key;
};

__device__ inline TilePlace locate_tile(const Sampler& sampler, i64 number) {
    const i64 tiles = sampler.pair_tiles + sampler.word_tiles;
    const i64 epoch = number / tiles, place = number - epoch * tiles;
    // Pair tiles are spread evenly among word tiles.
    const i64 pairs_before = place * sampler.pair_tiles / tiles;
    const bool of_words = (place + 1) * sampler.pair_tiles < (pairs_before + 1) * tiles;
    return {epoch, of_words ? place - pairs_before : pairs_before, of_words, draw(draw(sampler.seed, epoch), of_words)};
}

// Each line has one bag that is no item, so line_starts[line] - line items come before it.
__device__ inline i64 line_of_item(const Corpus& corpus, i64 item) {
    i64 line = 0;
    for (i64 end = corpus.lines; end - line > 1;) {
        const i64 middle = (line + end) >> 1;
        (corpus.line_starts[middle] - middle <= item ? line : end) = middle;
    }
    return line;
}

// `number` is that in the corpus of the item to pick, or -1 to draw one.
__device__ inline Example item_pair(const Corpus& corpus, int mode, i64 line, u64 key, i64 number) {
    const i64* starts = corpus.bag_starts;
    const i64 words = corpus.line_starts[line], end = corpus.line_starts[line + 1], first = words + 1;
    const i64 picked = number >= 0 ? number + line + 1
                       : mode == 4 ? first + 1
                                   : first + below(draw(key, 0), end - first);
    const Bag item = span(starts[picked], starts[picked + 1]);
    if (mode == 0) return {span(starts[words], starts[first]), item};
    if (mode == 1) return {spans(starts[words], starts[picked], starts[picked + 1], starts[end]), item};
    if (mode == 4) return {span(starts[words], starts[picked]), item};
    const Bag words_and_item = spans(starts[words], starts[first], starts[picked], starts[picked + 1]);
    if (mode == 2) return {words_and_item, spans(starts[first], starts[picked], starts[picked + 1], starts[end])};
    i64 other = first + below(draw(key, 1), end - first - 1);
    other += other >= picked;
    return {words_and_item, span(starts[other], starts[other + 1])};
}

// `number` is that in the corpus of the first answer, or -1 if the history has no order.
__device__ inline Example history_pair(const Corpus& corpus, i64 line, u64 key, i64 number) {
    const i64* starts = corpus.bag_starts;
    const i64 bag = corpus.line_starts[line];
    const i64 words = starts[bag], first = starts[bag + 1], end = starts[corpus.line_starts[line + 1]];
    if (number >= 0) {
        const i64 cut = starts[number + line + 1];
        return {spans(words, first, max(first, cut - RECENT_ITEMS), cut), span(cut, min(end, cut + NEXT_ITEMS))};
    }
    const bool is_newcomer = words < first && below(draw(key, 0), NEWCOMER_ODDS) == 0;
    return {spans(words, first, first, is_newcomer ? first : end), span(first, end)};
}

// The context and the word of a line's word example number `slot`.
__device__ inline Example word_pair(const Sampler& sampler, i64 line, i64 slot, u64 rotation) {
    const i64* starts = sampler.corpus.bag_starts;
    i64 bag = sampler.corpus.line_starts[line];
    i64 position = starts[bag] + slot;
    if (sampler.label_doc) {
        i64 end = sampler.corpus.line_starts[line + 1];
        const i64 length = starts[end] - starts[++bag];
        position = starts[bag] + (slot + below(draw(rotation, line), length)) % length;
        while (end - bag > 1) {
            const i64 middle = (bag + end) >> 1;
            (starts[middle] <= position ? bag : end) = middle;
        }
    }
    const i64 left = max(starts[bag], position - sampler.window);
    const i64 right = min(starts[bag + 1], position + sampler.window);
    return {spans(left, position, position + 1, right), span(position, position + 1)};
}

// Whether an example sees a word. Windows skip most of the frequent ones.
__device__ inline bool is_sampled(const Lexicon& lexicon, int word, u32 key, i64 position) {
    return feature_bits(key, u32(position)) >= __ldg(lexicon.discards + word);
}

// A word, and a context with up to the same random number of sampled words on each side.
__device__ inline Example window(const Sampler& sampler, i64 line, i64 slot, u64 key) {
    const i64 bag = sampler.corpus.line_starts[line];
    const i64 first = sampler.corpus.bag_starts[bag], end = sampler.corpus.bag_starts[bag + 1], position = first + slot;
    const auto seen = [&](i64 at) { return is_sampled(sampler.lexicon, __ldg(sampler.corpus.tokens + at), key, at); };
    if (!seen(position)) return {};
    const int reach = 1 + below(draw(key, 0), sampler.window);
    i64 left = position, right = position + 1;
    for (int before = 0; left > first && before < reach;) before += seen(--left);
    for (int after = 0; right < end && after < reach;) after += seen(right++);
    const Bag word = span(position, position + 1), context = spans(left, position, position + 1, right);
    return OBJECTIVE == SKIPGRAM ? Example{word, context} : Example{context, word};
}

__device__ inline Bag draw_output(const Sampler& sampler, int j, u64 key) {
    const Lexicon& lexicon = sampler.lexicon;
    int output = j;
    if (!sampler.every_output) {
        const i64 number = below(key, __ldg(lexicon.noise + lexicon.outputs));
        output = 0;
        for (int end = lexicon.outputs; end - output > 1;) {
            const int middle = output + (end - output) / 2;
            (__ldg(lexicon.noise + middle) <= number ? output : end) = middle;
        }
    }
    Bag bag = row_bag(lexicon.first_output + output);
    bag.dropout_key = u32(key);
    return bag;
}

// Example `i` of a tile. Its bags are empty past the end of the epoch.
__device__ inline Example draw_example(const Sampler& sampler, const TilePlace& tile, int i) {
    const i64 index = tile.place * sampler.tile_size + i;
    const u64 order = draw(tile.key, ORDER), key = draw(draw(tile.key, EXAMPLES), index);
    const i64 count = tile.of_words ? sampler.words : sampler.pairs;
    if (index >= count) return {};
    Example example;
    i64 line = shuffled(index, count, order);
    if (tile.of_words) {
        const i64 word = line;
        for (line = sampler.word_index[word / INDEX_STEP]; sampler.word_starts[line + 1] <= word;) ++line;
        const i64 slot = word - sampler.word_starts[line];
        example = OBJECTIVE >= SKIPGRAM ? window(sampler, line, slot, key)
                                        : word_pair(sampler, line, slot, draw(tile.key, ROTATION));
    } else {
        const Corpus& corpus = sampler.corpus;
        const i64 item = OBJECTIVE == STARSPACE && sampler.every_item ? line : -1;
        if (item >= 0) line = line_of_item(corpus, item);
        example = OBJECTIVE == STARSPACE && sampler.histories ? history_pair(corpus, line, key, item)
                                                              : item_pair(corpus, sampler.mode, line, key, item);
        if (OBJECTIVE == SUPERVISED && sampler.every_label)
            example.right =
                span(example.left.start + example.left.size, corpus.bag_starts[corpus.line_starts[line + 1]]);
    }
    example.weight = tile.of_words ? sampler.word_weight : 1.f;
    if (OBJECTIVE == STARSPACE && sampler.lexicon.corrections) {
        // The answer is a row like its rivals, and weighs the example.
        if (sampler.corpus.weights) example.weight *= fmaxf(0, sampler.corpus.weights[example.right.start]);
        example.right = row_bag(sampler.corpus.tokens[example.right.start]);
    }
    if (sampler.corpus.line_weights) example.weight *= sampler.corpus.line_weights[line];
    example.left.dropout_key = u32(key);
    example.right.dropout_key = u32(OBJECTIVE >= SKIPGRAM ? key : key >> 32);
    return example;
}

__device__ inline Bag draw_negative(const Sampler& sampler, const TilePlace& tile, int j) {
    const u64 stream = draw(tile.key, NEGATIVE_DRAWS);
    const i64 index = tile.place * sampler.negatives + j;
    if (OBJECTIVE != STARSPACE) return draw_output(sampler, j, spread(stream, index));
    const u64 key = draw(stream, index);
    if (sampler.draws_outputs) return draw_output(sampler, j, key);
    const i64* starts = sampler.corpus.bag_starts;
    const i64 line = below(key, sampler.corpus.lines);
    const i64 words = sampler.corpus.line_starts[line], end = sampler.corpus.line_starts[line + 1];
    const i64 picked = words + 1 + below(draw(key, 0), end - words - 1);
    Bag bag;
    if (tile.of_words) {
        const i64 sequence = sampler.label_doc ? picked : words, length = starts[sequence + 1] - starts[sequence];
        const i64 position = starts[sequence] + below(draw(key, 1), length);
        bag = span(position, position + (length > 0));
    } else if (sampler.mode == 2) {
        bag = spans(starts[words + 1], starts[picked], starts[picked + 1], starts[end]);
    } else {
        bag = span(starts[picked], starts[picked + 1]);
    }
    bag.dropout_key = u32(key);
    return bag;
}

// A wave's keys in a catalogue. embedgpu/planning/catalogue.py is the twin, and says how they are drawn.

__device__ inline i64 phase_of_wave(const Sampler& sampler, i64 tile) {
    return below(spread(draw(sampler.seed, -2), tile), CERTAIN);
}

__device__ inline int item_of_key(const Lexicon& lexicon, i64 phase, int key) {
    int item = 0;
    for (int end = lexicon.outputs + 1; end - item > 1;) {
        const int middle = item + (end - item) / 2;
        (__ldg(lexicon.noise + middle) <= phase + key * CERTAIN ? item : end) = middle;
    }
    return item;
}

__device__ inline int key_of_item(const Lexicon& lexicon, i64 phase, int item) {
    const i64 key = (__ldg(lexicon.noise + item) - phase + CERTAIN - 1) / CERTAIN;
    return phase + key * CERTAIN < __ldg(lexicon.noise + item + 1) ? int(key) : -1;
}

__device__ inline float chance_of_item(const Lexicon& lexicon, int item) {
    return float(lexicon.noise[item + 1] - lexicon.noise[item]) / CERTAIN;
}

__device__ inline float recency_weight(float recency, int distance) { return recency ? __powf(distance, -recency) : 1; }
