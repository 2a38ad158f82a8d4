// From raw texts to vectors. embedgpu/backends/cpu/reading.py is the twin.
//
// A text is cut into segments of equal size, so that a long one is as parallel as many short ones. A segment owns the
// tokens and the word n-grams that start in it, and reads on past its end to finish them.
#include "subwarp.cuh"
#include "meaning.cuh"
#include "pooling.cuh"
#include "texts.cuh"

constexpr int LONGEST_NGRAM = 64;
constexpr int ROWS_IN_FLIGHT = LANES == 1 || CHUNKS_PER_LANE > 4 ? 1 : 4;
enum Contents { EMPTY, UNKNOWN, KNOWN, DAMAGED };

// Both have rows of PITCH floats. A frequent word's row is already summed with those of its character n-grams.
struct SummedRows {
    const float* table;
    const float* summed;
    const int* summed_sizes;
    int summed_count;
};

struct Partials {
    float* sums;  // CHUNKS float4s for each segment.
    i64* notes;   // For each segment: 8 x its features, 4 if one is a label, 2 if one is known, 1 if it ends the text.
};

// What a warp has gathered. Each subwarp has a part of the sum, and each thread a part of the rest.
struct Bag {
    Vector sum;
    i64 features = 0;
    bool is_known = false, has_label = false;

    // Each thread brings a row, or -1.
    __device__ void add(const float* table, int row, int weight = 1) {
        features += row >= 0 ? weight : 0;
        accumulate<ROWS_IN_FLIGHT, false>(sum, {row, 1}, 0, [&](int each, int chunk) -> float4 {
            const float* values = table + i64(each) * PITCH + 4 * chunk;
            if (PITCH % 4 == 0) return __ldg(reinterpret_cast<const float4*>(values));
            const auto at = [&](int i) { return 4 * chunk + i < DIM ? __ldg(values + i) : 0.f; };
            return {at(0), at(1), at(2), at(3)};
        });
    }

    // Each thread brings a token. The warp then spells out one at a time, with a thread for each n-gram.
    __device__ void add_tokens(Token token, Meaning meaning, Reading reading, SummedRows rows) {
        is_known |= meaning.row >= 0 && meaning.row != reading.end_row && meaning.row != reading.start_row;
        has_label |= meaning.row >= reading.word_count;
        const bool is_summed = meaning.has_subwords && 0 <= meaning.row && meaning.row < rows.summed_count;
        add(rows.table, is_summed ? -1 : meaning.row);
        if (MAXN < MINN) return;
        add(rows.summed, is_summed ? meaning.row : -1, is_summed ? rows.summed_sizes[meaning.row] : 0);
        constexpr int LENGTHS = MAXN < MINN ? 1 : MAXN - MINN + 1;
        for (u32 words = __ballot_sync(WHOLE_WARP, meaning.has_subwords && !is_summed); words; words &= words - 1) {
            const auto word = reinterpret_cast<const u8*>(__shfl_sync(WHOLE_WARP, u64(token.bytes), __ffs(words) - 1));
            const i64 size = __shfl_sync(WHOLE_WARP, token.size, __ffs(words) - 1);
            for (i64 first = 0; first < (size + 2) * LENGTHS; first += 32) {
                const i64 mine = first + warp_lane();
                const int bucket = character_ngram(word, size, mine / LENGTHS, MINN + mine % LENGTHS);
                const int row = row_of_bucket(bucket, reading);
                add(rows.table, row);
                is_known |= row >= 0;
            }
        }
    }

    // The warp brings one word, whose pieces NUL parts. A thread takes the piece that starts at one of 32 bytes.
    __device__ void add_pieces(const u8* word, i64 size, Reading reading, SummedRows rows) {
        for (i64 first = 0; first < size; first += 32) {
            const i64 start = first + warp_lane();
            i64 length = 0;
            if (start < size && (start == 0 || !word[start - 1]))
                while (start + length < size && word[start + length]) ++length;
            const Token piece = Token::at(word + start, length);
            add_tokens(piece, length ? meaning_of(piece, reading) : Meaning{}, reading, rows);
        }
    }

    // As `add_tokens`, but each word counts as its unit vector. A subwarp is then a whole warp.
    __device__ void add_unit_words(Token token, Meaning meaning, Reading reading, SummedRows rows) {
        for (u32 words = __ballot_sync(WHOLE_WARP, meaning.is_word); words; words &= words - 1) {
            const int owner = __ffs(words) - 1;
            const bool is_mine = warp_lane() == owner;
            Bag word;
            if (IN_PIECES) {
                const auto bytes = reinterpret_cast<const u8*>(__shfl_sync(WHOLE_WARP, u64(token.bytes), owner));
                word.add_pieces(bytes, __shfl_sync(WHOLE_WARP, token.size, owner), reading, rows);
            } else {
                word.add_tokens(token, is_mine ? meaning : Meaning{}, reading, rows);
            }
            const float square = word.sum.dot(word.sum);
            if (square == 0) continue;
            for_my_chunks(
                [&](int slot, int) { add_scaled(sum.chunks[slot], 1 / sqrtf(square), word.sum.chunks[slot]); });
            features += is_mine, is_known |= word.is_known;
        }
    }
};

// A warp owns a segment. A thread owns one of 32 bytes while the warp looks for tokens, and then one of 32 tokens.
// A block is only a group of warps.
extern "C" __global__ void __launch_bounds__(THREADS)
    sum_segments(Texts texts, Reading reading, SummedRows rows, Partials out) {
    constexpr int QUEUE = 64, RING = 2 * LONGEST_NGRAM;
    __shared__ i64 queues[THREADS / 32][QUEUE];  // Rings of where tokens start,
    __shared__ int rings[THREADS / 32][RING];    // and of words' hashes.
    const i64 segment = warp_index();
    if (segment >= texts.segments) return;
    i64* queue = queues[threadIdx.x / 32];
    int* hashes = rings[threadIdx.x / 32];
    const i64* plan = texts.plan + 3 * text_of(segment, texts);
    const i64 start = plan[0], stop = plan[1];
    i64 position = start + (segment - plan[2]) * SEGMENT_BYTES;
    const i64 limit = min(position + SEGMENT_BYTES, stop + 1);  // fastText's word for the end of a line is at `stop`.

    Bag bag;
    u32 found = 0, taken = 0;  // Tokens.
    int words = 0, own_words = 0;
    bool has_ended = false, ends_text = false;
    const auto reads_on = [&] {
        return position < limit || (position <= stop && own_words && words < own_words + NGRAMS - 1);
    };
    while (!has_ended && (taken != found || reads_on())) {
        for (bool goes = reads_on(); goes; position += 32, goes = found - taken < 32 && position < limit) {
            const i64 at = position + warp_lane();
            bool starts = at <= stop && (at == start || separates(texts.data[at - 1]));
            if (!EMPTY_TOKENS) starts = at == stop ? ENDS_LINES : starts && !separates(texts.data[at]);
            const u32 ballot = __ballot_sync(WHOLE_WARP, starts);
            if (starts) queue[(found + lanes_before_me(ballot)) % QUEUE] = at;
            found += __popc(ballot);
        }
        __syncwarp();

        bool exists = warp_lane() < found - taken;
        const i64 at = exists ? queue[(taken + warp_lane()) % QUEUE] : stop;
        taken += min(found - taken, 32u);
        const bool is_added = ENDS_LINES && at == stop;
        const Token token =
            Token::at(is_added ? reading.marks : texts.data + at, is_added ? END_TOKEN_SIZE : stop - at);
        if (ENDS_LINES && !LITERAL) {  // A text that spells that word out ends there.
            const u32 ends = __ballot_sync(WHOLE_WARP, exists && token.is_end());
            has_ended = ends, exists &= !lanes_before_me(ends);
            ends_text = __any_sync(WHOLE_WARP, exists && token.is_end() && at < limit);
        }
        const Meaning meaning = exists ? meaning_of(token, reading) : Meaning{};
        if (UNIT_WORDS)
            bag.add_unit_words(token, at < limit ? meaning : Meaning{}, reading, rows);
        else
            bag.add_tokens(token, at < limit ? meaning : Meaning{}, reading, rows);
        if (NGRAMS == 1) continue;

        const u32 ballot = __ballot_sync(WHOLE_WARP, meaning.is_word);
        const int mine = words + lanes_before_me(ballot);
        if (meaning.is_word) hashes[mine % RING] = token.hash;
        words += __popc(ballot), own_words += __popc(__ballot_sync(WHOLE_WARP, meaning.is_word && at < limit));
        __syncwarp();
        u64 state = int(token.hash), power = 1;
        for (int first = mine - 1, length = 2; length <= NGRAMS; --first, ++length) {  // The n-grams that end here.
            const bool is_own = meaning.is_word && 0 <= first && first < own_words;
            power *= NGRAM_MULTIPLIER;
            if (meaning.is_word && first >= 0) state += power * u64(hashes[first % RING]);
            const int row = row_of_bucket(is_own ? int(state % BUCKETS) : -1, reading);
            bag.add(rows.table, row);
            bag.is_known |= MAXN && row >= 0;  // With subwords, a bucket may be a word's own.
        }
    }

    for (float4& chunk : bag.sum.chunks)
        for (int step = LANES; step < 32; step *= 2) {
            const auto other = [&](float value) { return __shfl_xor_sync(WHOLE_WARP, value, step); };
            add_scaled(chunk, 1, {other(chunk.x), other(chunk.y), other(chunk.z), other(chunk.w)});
        }
    float4* sum = reinterpret_cast<float4*>(out.sums) + segment * CHUNKS;
    if (warp_lane() < LANES) for_my_chunks([&](int slot, int chunk) { sum[chunk] = bag.sum.chunks[slot]; });
    const i64 note = 8 * warp_sum(bag.features) + 4 * bool(__any_sync(WHOLE_WARP, bag.has_label)) +
                     2 * bool(__any_sync(WHOLE_WARP, bag.is_known)) + ends_text;
    if (warp_lane() == 0) out.notes[segment] = note;
}

// A warp owns a text, and a thread every 32nd column of its vector. A block is only a group of warps.
extern "C" __global__ void join_segments(Texts texts, Reading reading, SummedRows rows, Partials partials,
                                         Pooling pooling, float* out, i64 width, u8* contents) {
    const i64 text = warp_index();
    if (text >= texts.count) return;
    const i64 first = texts.plan[3 * text + 2];
    i64 stop = first, features = 0, notes = 0;
    while (stop < texts.plan[3 * text + 5] && !(notes & 1)) {
        const i64 note = partials.notes[stop++];
        features += note / 8, notes |= note;
    }
    const int intercept_row = reading.intercept && features && !(notes & 4) ? row_of_bucket(0, reading) : -1;
    if (intercept_row >= 0) features += reading.intercept;
    float* vector = out + text * width;
    for (int column = warp_lane(); column < width; column += 32) {
        double sum = 0;
        for (i64 segment = first; segment < stop && column < DIM; ++segment)
            sum += partials.sums[segment * 4 * CHUNKS + column];
        if (intercept_row >= 0 && column < DIM)
            sum += reading.intercept * rows.table[i64(intercept_row) * PITCH + column];
        vector[column] = sum;
    }
    const double square = normalize(vector, DIM, features, pooling);
    if (warp_lane() == 0) contents[text] = 0 * square != 0 ? DAMAGED : notes & 2 ? KNOWN : features ? UNKNOWN : EMPTY;
}
