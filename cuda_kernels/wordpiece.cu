// BERT's WordPiece. embedgpu/text/wordpiece.py is the twin, and it and wordpiece_tables.py describe the tables.
#define SEPARATORS 0  // A `Token` here is a part of a word, whose size is known.
#include "cutting.cuh"
#include "tokens.cuh"

constexpr int BREAK = 0, FOR_LIBRARY = 1, TABLED_CODES = 0x20000, ENDING_BYTES = 7;
constexpr int WORD_BYTES = 256;  // With the room for a prefix. The host cuts a text whose word needs more.
constexpr i64 SPACES = 1ll << ' ' | 1 << '\t' | 1 << '\n' | 1 << '\r';  // These part words for every normaliser.

struct Strings {
    const u8* data;
    const i64* starts;
};

struct Normalizing {
    Strings spellings;
    const u64* endings;
    int ending_count;
};

struct Vocabulary {
    Lookup lookup;
    const u8* prefix;
    int prefix_size;
    int longest;
    int max_word_characters;
    int unknown_id;
};

struct Cutting {
    Normalizing normalizing;
    Vocabulary vocabulary;
    Strings names;
    const u8* label_prefix;
    int label_prefix_size;
    i64 separators;
    bool has_end_token;
};

// It takes normalised bytes, and writes the pieces of each word that they complete.
struct Cutter {
    const Cutting& cutting;
    u8* out;
    i64 room;  // Bytes beyond it are only counted.
    i64 size = 0;
    i64 word_size = 0, characters = 0;
    u64 latest = 0;  // The last eight normalised bytes, the newest at the top.
    bool needs_host = false;

    __device__ void write(u8 byte) {
        if (size < room) out[size] = byte;
        ++size;
    }

    __device__ void write_piece(int id) {
        const i64 start = cutting.names.starts[id], stop = cutting.names.starts[id + 1];
        if (!out) size += stop - start;
        for (i64 place = start; out && place < stop; ++place) write(cutting.names.data[place]);
    }

    // Returns whether the whole word has pieces. The prefix is written over the bytes before each.
    __device__ bool write_pieces(u8* word) {
        const Vocabulary& vocabulary = cutting.vocabulary;
        for (int start = 0, first = 0; start < word_size;) {
            int end = min(int(word_size), first + vocabulary.longest), id = -1;
            while (end > start && (id = Token::at(word + first, end - first).find(vocabulary.lookup)) < 0) --end;
            if (id < 0) return false;
            write_piece(id);
            start = end, first = end - vocabulary.prefix_size;
            for (int i = 0; i < vocabulary.prefix_size; ++i) word[first + i] = vocabulary.prefix[i];
        }
        return true;
    }

    __device__ bool word_fits() const { return cutting.vocabulary.prefix_size + word_size <= WORD_BYTES; }

    __device__ void end_word(u8* word) {
        const Vocabulary& vocabulary = cutting.vocabulary;
        const i64 size_before = size;
        const bool is_too_long = characters > vocabulary.max_word_characters;
        needs_host |= !is_too_long && !word_fits();
        if (is_too_long || !word_fits() || !write_pieces(word)) {
            size = size_before;
            write_piece(vocabulary.unknown_id);
        }
        word_size = characters = 0;
    }

    // Returns whether the byte ends a word.
    __device__ bool take(u8 byte, u8* word) {
        latest = latest >> 8 | u64(byte) << 56;
        needs_host |= byte == FOR_LIBRARY;
        if (byte == BREAK) {
            for (int i = 0; i < cutting.normalizing.ending_count; ++i)
                needs_host |= cutting.normalizing.endings[i] == latest >> 8 * (8 - ENDING_BYTES);
            return word_size;
        }
        ++word_size, characters += (byte & 0xC0) != 0x80;
        if (word_fits()) word[word_size - 1] = byte;
        return false;
    }
};

// A thread owns the tokens that start in one segment, and reads past its end to finish them. Warps and blocks own
// nothing. Without `out`, it puts the size of its result in offsets[segment], or -1 if the host must cut its text.
// With `out`, `offsets` has the running sums of those sizes, and it writes its result there.
extern "C" __global__ void cut_segments(Texts texts, Cutting cutting, i64* offsets, u8* out) {
    const i64 segment = i64(blockIdx.x) * blockDim.x + threadIdx.x;
    if (segment >= texts.segments) return;
    const u8* data = texts.data;
    const Strings spellings = cutting.normalizing.spellings;
    const Segment own = Segment::at(segment, texts, SPACES);
    Cutter cutter = {cutting, out ? out + offsets[segment] : out, out ? offsets[segment + 1] - offsets[segment] : 0};
    u8 buffer[WORD_BYTES];
    u8* word = buffer + cutting.vocabulary.prefix_size;

    i64 position = own.position, next = 0, last = 0;  // `next` to `last` is what is left of a character's spelling.
    u8 before = ' ';
    // The inner loop gathers a word, so that the threads of a warp look their words up together.
    for (bool has_ended = false; !has_ended; cutter.end_word(word)) {
        while (true) {
            if (next < last) {
                if (cutter.take(spellings.data[next++], word)) break;
                continue;
            }
            has_ended = position >= (is_among(SPACES, before) ? own.limit : own.stop);
            if (has_ended) break;
            const i64 left = own.stop - position;
            if (is_among(cutting.separators, before) && !is_among(cutting.separators, data[position]) &&
                (starts_with(data + position, left, cutting.label_prefix, cutting.label_prefix_size) ||
                 (cutting.has_end_token && is_end_token(data + position, left, cutting.separators)))) {
                if (cutter.word_size) break;
                for (; position < own.stop && !is_among(cutting.separators, data[position]); ++position)
                    cutter.write(before = data[position]);
                cutter.write(' ');
                continue;
            }
            before = data[position];
            const int code = next_character(data, position, own.stop);
            cutter.needs_host |= code >= TABLED_CODES;
            if (code < TABLED_CODES) next = spellings.starts[code], last = spellings.starts[code + 1];
        }
    }
    if (!out) offsets[segment] = cutter.needs_host ? -1 : cutter.size;
}

// A thread owns a text that has been cut, in which a space follows each piece. It moves the text's stop back to the end
// of its last piece that counts. Warps and blocks own nothing.
extern "C" __global__ void truncate_texts(const u8* data, const i64* starts, i64* stops, i64 count, i64 max_pieces) {
    const i64 text = i64(blockIdx.x) * blockDim.x + threadIdx.x;
    if (text >= count || stops[text] - starts[text] <= max_pieces) return;
    i64 position = starts[text];
    for (i64 pieces = 0; position < stops[text] && pieces < max_pieces; ++position) pieces += data[position] == ' ';
    stops[text] = position;
}
