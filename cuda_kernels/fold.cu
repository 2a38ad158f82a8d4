// `-tokenizer words`. embedgpu/text/folder.py is the twin, and it and folding.py describe the tables.
#include "cutting.cuh"

constexpr int CLASS_BITS = 0xFF, CONTINUES = 0x100, CHANGES = 0x200, COMPOSES = 0x400, ENTRY_SHIFT = 11, CODE_BITS = 21;
constexpr int FIRST_JOINER = 0x200C, LAST_JOINER = 0x200D;
constexpr int LONGEST_CLUSTER = 64;  // In codes. The host cuts a text that has a longer one.

struct Characters {
    const int* traits;
    const i64* starts;
    const int* codes;
    const i64* pairs;
    int pair_count;
};

struct Folding {
    Characters characters;
    const u32* ascii;
    const u8* label_prefix;
    int prefix_size;
    i64 separators;
    bool drops_labels;
    bool has_end_token;
};

struct Cluster {
    int codes[LONGEST_CLUSTER];
    int count = 0;
    bool is_too_long = false;

    __device__ void add(int code) {
        is_too_long |= count == LONGEST_CLUSTER;
        if (!is_too_long) codes[count++] = code;
    }

    // One of the two lists of a character's entry.
    __device__ void add_list(const Characters& table, int code, int which) {
        const int entry = table.traits[code] >> ENTRY_SHIFT;
        if (!entry) return add(code);
        const i64* span = table.starts + 2 * entry + which;
        for (i64 place = span[0]; place < span[1]; ++place) add(table.codes[place]);
    }

    // Unicode's canonical ordering and composition.
    __device__ void compose(const Characters& table) {
        const auto class_of = [&](int code) { return table.traits[code] & CLASS_BITS; };
        for (int i = 1; i < count; ++i) {
            const int code = codes[i], own_class = class_of(code);
            int place = i;
            for (; own_class && place && class_of(codes[place - 1]) > own_class; --place) codes[place] = codes[place - 1];
            codes[place] = code;
        }
        int size = 0, starter = -1, last_class = -1;
        for (int i = 0; i < count; ++i) {
            const int code = codes[i], own_class = class_of(code);
            const bool may_join = table.traits[code] & COMPOSES && starter >= 0 && last_class < own_class;
            if (const int joined = may_join ? composite(table, codes[starter], code) : 0) {
                codes[starter] = joined;
                continue;
            }
            if (!own_class) starter = size;
            last_class = own_class ? own_class : -1;
            codes[size++] = code;
        }
        count = size;
    }

    // 0 if there is none.
    __device__ static int composite(const Characters& table, int first, int second) {
        const i64 wanted = i64(first) << CODE_BITS | second;
        int low = 0, high = table.pair_count - 1;
        while (low < high) {
            const int middle = (low + high) / 2;
            if (table.pairs[middle] >> CODE_BITS < wanted)
                low = middle + 1;
            else
                high = middle;
        }
        return table.pairs[low] >> CODE_BITS == wanted ? table.pairs[low] & ((1 << CODE_BITS) - 1) : 0;
    }
};

// Bytes beyond its room are only counted.
struct Writer {
    u8* out;
    i64 room;
    i64 size = 0;
    i64 joiners = -1;  // Where those begin that end the output so far. They go unless more of the piece follows.
    bool is_in_piece = false;

    __device__ void put_byte(int byte) {
        if (size < room) out[size] = byte;
        ++size;
    }

    __device__ void end_piece() {
        if (joiners >= 0) size = joiners;
        joiners = -1, is_in_piece = false;
    }

    __device__ void put(int code) {
        if (code <= ' ') {
            end_piece();
        } else if (code < FIRST_JOINER || code > LAST_JOINER) {
            joiners = -1, is_in_piece = true;
        } else if (!is_in_piece) {
            return;
        } else if (joiners < 0) {
            joiners = size;
        }
        if (code < 0x80 || code >> 8 == ESCAPED_BYTES >> 8) return put_byte(code);
        const int more = code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
        put_byte(0x780 >> more | code >> 6 * more);
        for (int i = more - 1; i >= 0; --i) put_byte(0x80 | (code >> 6 * i & 0x3F));
    }
};

// If a label or the word </s> starts at `position`, it passes over that.
__device__ inline bool copy_markup(const Folding& folding, const u8* data, i64& position, i64 stop, Writer& writer) {
    const bool is_label = starts_with(data + position, stop - position, folding.label_prefix, folding.prefix_size);
    const bool is_end = folding.has_end_token && is_end_token(data + position, stop - position, folding.separators);
    for (; (is_label || is_end) && position < stop && !is_among(folding.separators, data[position]); ++position)
        if (!(is_label && folding.drops_labels)) writer.put_byte(data[position]);
    return is_label || is_end;
}

// Folds the cluster at `position`, and passes over it. Returns false if it is too long.
__device__ inline bool fold_cluster(const Characters& table, const u8* data, i64& position, i64 stop, Writer& writer) {
    i64 start = position;
    const int first = next_character(data, position, stop);
    bool changes = table.traits[first] & CHANGES;
    for (i64 after = position; after < stop && table.traits[next_character(data, after, stop)] & CONTINUES;)
        position = after, changes = true;
    if (!changes) {
        writer.put(first);
        return true;
    }
    Cluster normal, mapped;
    while (start < position) normal.add_list(table, next_character(data, start, position), 0);
    normal.compose(table);
    for (int i = 0; i < normal.count; ++i) mapped.add_list(table, normal.codes[i], 1);
    mapped.compose(table);
    for (int i = 0; i < mapped.count; ++i) writer.put(mapped.codes[i]);
    return !(normal.is_too_long || mapped.is_too_long);
}

// A thread owns the tokens that start in one segment, and reads past its end to finish them. Warps and blocks own
// nothing. Without `out`, it puts the size of its result in offsets[segment], or -1 if a cluster is too long.
// With `out`, `offsets` has the running sums of those sizes, and it writes its result there.
extern "C" __global__ void cut_segments(Texts texts, Folding folding, i64* offsets, u8* out) {
    const i64 segment = i64(blockIdx.x) * blockDim.x + threadIdx.x;
    if (segment >= texts.segments) return;
    const u8* data = texts.data;
    const Segment own = Segment::at(segment, texts, folding.separators);
    const i64 limit = own.limit, stop = own.stop;
    i64 position = own.position;

    Writer writer = out ? Writer{out + offsets[segment], offsets[segment + 1] - offsets[segment]} : Writer{};
    bool starts_token = true, fits = true;
    while (position < (starts_token ? limit : stop)) {
        const u8 byte = data[position];
        const u32 plain = folding.ascii[byte];
        if (is_among(folding.separators, byte)) {
            writer.put(byte ? ' ' : 0);
            ++position;
        } else if (starts_token && copy_markup(folding, data, position, stop, writer)) {
        } else if (plain && (position + 1 == stop || data[position + 1] < 0x80)) {
            for (int i = 0; i < int(plain >> 24); ++i) writer.put(plain >> 8 * i & 0xFF);
            ++position;
        } else {
            fits &= fold_cluster(folding.characters, data, position, stop, writer);
        }
        starts_token = is_among(folding.separators, byte);
    }
    writer.end_piece();
    if (!out) offsets[segment] = fits ? writer.size : -1;
}
