// From a training text to its vocabulary, and then to its corpus. embedgpu/text/scan.py and assemble.py are the twins,
// and give the same arrays. What they can do and these cannot sets UNSUITED, and the host then reads the text itself.
//
// A thread owns the lines that start in one segment of the text, or in two kernels one symbol. Warps and blocks own
// nothing. The text ends with a line end, which fastText's word for it follows.
#include "tokens.cuh"

constexpr int LONGEST_LINE = 1 << 20;  // One thread would keep the whole card waiting for a longer one.
enum Note { SYMBOLS, UNSUITED };
enum Verdict { USABLE, BLANK, NO_WORD, NO_ITEM, ONE_ITEM };

struct Text {
    const u8* bytes;
    i64 size;
    bool ends_lines;
    u64* slots;  // A hash table of `Slot`s, with open addressing.
    u64 mask;
    i64* listed;  // The slots in use, in no fixed order. There is room for half of all.
    u64* notes;
};

struct Slot {
    u64 key;
    u64 from_end;  // Its first occurrence, counted back from the text's end, so that 0 is none.
    u64 count;
    u64 id;  // Its place in the order of first occurrence.
};

__device__ inline i64 thread_index() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }

// A line end stands for fastText's word.
__device__ inline Token token_at(const Text& text, i64 position) {
    return text.bytes[position] == '\n' ? Token::at(text.bytes + text.size, END_TOKEN_SIZE)
                                        : Token::at(text.bytes + position, LONGEST_LINE);
}

// Calls visit(token, position) from `position` on, until it returns false or the line or field ends. Returns where.
template <class Visit>
__device__ inline i64 for_each_token(const Text& text, i64 position, bool tab_ends, Visit visit) {
    for (const i64 limit = position + LONGEST_LINE; position < limit;) {
        const u8 byte = text.bytes[position];
        if (byte == '\n' && text.ends_lines) visit(token_at(text, position), position);
        if (byte == '\n' || (byte == '\t' && tab_ends)) return position;
        const Token token = Token::at(text.bytes + position, LONGEST_LINE);
        if (token.size && !visit(token, position)) return position;
        position += max(token.size, 1ll);
    }
    text.notes[UNSUITED] = 1;
    return text.size - 1;
}

// Calls read(position) for each of the segment's lines. It returns where the line ends.
template <class Read>
__device__ inline void for_each_line(const Text& text, i64 segment, Read read) {
    const i64 stop = min(text.size, (segment + 1) * SEGMENT_BYTES);
    i64 position = segment * SEGMENT_BYTES;
    while (0 < position && position < stop && text.bytes[position - 1] != '\n') ++position;
    while (position < stop) {
        const u8* head = text.bytes + position;
        const bool has_byte_order_mark = head[0] == 0xEF && head[1] == 0xBB && head[2] == 0xBF;
        position = read(position + (has_byte_order_mark ? 3 : 0)) + 1;
    }
}

// The slot of a key, which is claimed if it is new. Null once the table is too full.
__device__ inline Slot* slot_of(const Text& text, u64 key) {
    for (u64 place = home_of(key);; ++place) {
        Slot* slot = reinterpret_cast<Slot*>(text.slots) + (place & text.mask);
        u64 found = __ldcg(&slot->key);
        if (found == key) return slot;
        if (__ldcg(text.notes + SYMBOLS) > text.mask / 2) return nullptr;
        if (!found && !(found = atomicCAS(&slot->key, 0ull, key))) {
            const u64 number = atomicAdd(text.notes + SYMBOLS, 1ull);
            if (number <= text.mask / 2) text.listed[number] = place & text.mask;
            return slot;
        }
        if (found == key) return slot;
    }
}

// It trusts the keys. `assemble` compares the bytes.
extern "C" __global__ void count_symbols(Text text, i64 first_segment) {
    for_each_line(text, first_segment + thread_index(), [&](i64 start) {
        return for_each_token(text, start, false, [&](const Token& token, i64 position) {
            if (text.ends_lines && token.is_end() && text.bytes[position] != '\n') text.notes[UNSUITED] = 1;
            if (Slot* slot = slot_of(text, token.key())) {
                const u64 from_end = text.size - position;
                if (__ldcg(&slot->from_end) < from_end) atomicMax(&slot->from_end, from_end);
                atomicAdd(&slot->count, 1ull);
            }
            return true;
        });
    });
}

__device__ inline Slot& listed_slot(const Text& text, i64 number) {
    return reinterpret_cast<Slot*>(text.slots)[text.listed[number]];
}

__device__ inline Token spelling_of(const Text& text, const Slot& slot) {
    return token_at(text, text.size - slot.from_end);
}

// Writes each listed symbol's first position, size and count.
extern "C" __global__ void describe_symbols(Text text, i64 count, i64* out) {
    const i64 number = thread_index();
    if (number >= count) return;
    const Slot& slot = listed_slot(text, number);
    out[number] = text.size - slot.from_end, out[count + number] = spelling_of(text, slot).size;
    out[2 * count + number] = slot.count;
}

// Gives listed symbol order[i] the id i, and copies its bytes to out[starts[i]] on.
extern "C" __global__ void number_symbols(Text text, i64 count, const i64* order, const i64* starts, u8* out) {
    const i64 id = thread_index();
    if (id >= count) return;
    Slot& slot = listed_slot(text, order[id]);
    const Token token = spelling_of(text, slot);
    slot.id = id;
    for (i64 i = 0; i < token.size; ++i) out[starts[id] + i] = token.bytes[i];
}

// These three are as in embedgpu/text/assemble.py, and `Plan` in build.py.
struct Needs {
    bool words;
    int items;
};

struct Grouping {
    bool has_fields;
    Needs needs;
    bool has_words_bag;
    int word_count;
    int symbol_count;
    int ngrams;
    int bucket;
    int end_row;
};

struct AssemblyPlan {
    const int* rows;
    const i64* subword_starts;  // Null without subwords.
    const int* subwords;
    const u8* prefix;
    int prefix_size;
    Grouping grouping;
};

// How much of each array a segment fills, or where its share starts.
struct Extent {
    i64 tokens, bags, lines, verdicts;
};

struct Arrays {
    int* tokens;
    i64* bag_starts;
    i64* line_starts;
    u8* verdicts;
};

// It writes nothing from `limit` on. So with a limit of 0 it only measures, and a line that is dropped in the end never
// reaches the next segment's share.
struct Assembler {
    const Text& text;
    const AssemblyPlan& plan;
    Arrays out;
    Extent at, limit;

    __device__ void append(int row) {
        if (at.tokens++ < limit.tokens) out.tokens[at.tokens - 1] = row;
    }

    __device__ void end_bag() {
        if (at.bags++ < limit.bags) out.bag_starts[at.bags] = at.tokens;
    }

    __device__ i64 id_of(const Token& token) const {
        const Slot& slot = *slot_of(text, token.key());
        if (token.size >= 8) {
            const u8* first = text.bytes + text.size - slot.from_end;
            if (!token.starts_with(first, token.size) || !separates(first[token.size])) text.notes[UNSUITED] = 1;
        }
        return slot.id;
    }

    __device__ bool is_label(const Token& token) const { return token.starts_with(plan.prefix, plan.prefix_size); }

    // Of a field with so many tokens that are no labels.
    __device__ void append_ngrams(i64 start, i64 words) {
        const Grouping& grouping = plan.grouping;
        if (at.tokens >= limit.tokens) {
            const i64 lengths = max(0ll, min(i64(grouping.ngrams), words) - 1);
            at.tokens += lengths * words - lengths * (lengths + 1) / 2;
            return;
        }
        for_each_token(text, start, grouping.has_fields, [&](const Token& first, i64 position) {
            if (is_label(first) || text.bytes[position] == '\n') return true;
            u64 state = int(first.hash);
            int length = 1;
            for_each_token(text, position + first.size, grouping.has_fields, [&](const Token& next, i64) {
                if (is_label(next)) return true;
                state = state * NGRAM_MULTIPLIER + u64(int(next.hash));
                append(grouping.symbol_count + int(state % u64(grouping.bucket)));
                return ++length < grouping.ngrams;
            });
            return true;
        });
    }

    // Returns where the line ends.
    __device__ i64 add_line(i64 position) {
        const Grouping& grouping = plan.grouping;
        const int word_limit = grouping.has_fields ? grouping.symbol_count : grouping.word_count;
        const Extent before = at;
        i64 words = 0;
        bool is_blank = true;
        if (grouping.has_fields && !grouping.has_words_bag) end_bag();
        for (i64 start = position; at.verdicts == before.verdicts; start = position + 1) {
            const i64 first_token = at.tokens;
            i64 first_label = -1, last_label = -1, in_ngrams = 0;
            position = for_each_token(text, start, grouping.has_fields, [&](const Token& token, i64 place) {
                const i64 id = id_of(token);
                const int row = plan.rows[id];
                if (row >= word_limit)
                    first_label = first_label < 0 ? place : first_label, last_label = place;
                else if (row >= 0)
                    append(row);
                if (plan.subword_starts)
                    for (i64 i = plan.subword_starts[id]; i < plan.subword_starts[id + 1]; ++i)
                        append(plan.subwords[i]);
                in_ngrams += grouping.ngrams > 1 && !is_label(token);
                is_blank &= row == grouping.end_row;
                return true;
            });
            if (grouping.ngrams > 1) append_ngrams(start, in_ngrams);
            if (at.bags == before.bags) words = at.tokens - first_token;
            if (at.bags == before.bags || at.tokens > first_token) end_bag();
            if (first_label >= 0)
                for_each_token(text, first_label, false, [&](const Token& token, i64 place) {
                    const int row = plan.rows[id_of(token)];
                    if (row >= word_limit) append(row), end_bag();
                    return place < last_label;
                });
            at.verdicts += text.bytes[position] == '\n';
        }
        const i64 items = at.bags - before.bags - 1;
        const Verdict verdict = items < grouping.needs.items     ? (items ? ONE_ITEM : NO_ITEM)
                                : grouping.needs.words && !words ? NO_WORD
                                                                 : USABLE;
        if (before.verdicts < limit.verdicts) out.verdicts[before.verdicts] = is_blank ? BLANK : verdict;
        if (verdict != USABLE)
            at.tokens = before.tokens, at.bags = before.bags;
        else if (at.lines++ < limit.lines)
            out.line_starts[at.lines] = at.bags;
        return position;
    }
};

// `extents` has an Extent for each segment, and one more. With `measures`, a segment writes its size to the next one's.
// Otherwise they have been summed up, and it fills its share of the arrays.
extern "C" __global__ void assemble(Text text, i64 first_segment, AssemblyPlan plan, i64* extents, bool measures,
                                    Arrays out) {
    const i64 segment = first_segment + thread_index();
    if (segment * SEGMENT_BYTES >= text.size) return;
    Extent* own = reinterpret_cast<Extent*>(extents) + segment;
    Assembler assembler = {text, plan, out, measures ? Extent{} : own[0], measures ? Extent{} : own[1]};
    for_each_line(text, segment, [&](i64 start) { return assembler.add_line(start); });
    if (measures) own[1] = assembler.at;
}
