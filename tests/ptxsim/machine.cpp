// Runs a grid of programs, and checks every access to memory.
//
// Each launch runs twice: with programs and warps in descending order, and then in ascending order,
// with other rubbish in registers and shared memory. Both must leave the same bytes.
#include "machine.h"

#include <algorithm>
#include <cstdarg>
#include <cstdio>

Approximation approximation;

// As `machine.py` lays it out.
struct Launch {
    const Instruction* code;
    const u64 *literals, *regions;  // a region is a start and a stop, and they are in order
    u8* parameters;
    int64_t register_count, literal_count, region_count, parameter_bytes, shared_bytes, warps;
    int64_t grid[3], approximation, twice;
    int64_t failed_at;  // a result
    char message[512];
};

namespace {

// The first registers, in the order of `decode.py`. The literals follow them.
enum Special { TID_X, CTAID_X, NCTAID_X = CTAID_X + 3, LANEID = NCTAID_X + 3, SINK, FIRST_LITERAL };

struct Region { u64 start, stop; std::vector<u8> before, first_result; };
struct Touches { u64 epoch; u32 readers, writers; };  // by warps, since the last barrier

Launch* launch;
std::vector<Opcode> opcodes;
std::vector<Region> regions;
std::vector<Register> register_file;
std::vector<u8> shared;
std::vector<Touches> touches;
u64 epoch;

u8* locate_global(u64 address, int size, bool writes) {
    auto after = std::upper_bound(regions.begin(), regions.end(), address,
                                  [](u64 at, const Region& region) { return at < region.start; });
    if (after == regions.begin()) fail("out of bounds: %#lx is before every tensor", address);
    Region& region = after[-1];
    if (address + size > region.stop || address + size < address)
        fail("out of bounds: %d bytes at offset %lu of a tensor of %lu bytes", size,
             address - region.start, region.stop - region.start);
    if (writes && launch->twice && region.before.empty())
        region.before.assign((u8*)region.start, (u8*)region.stop);
    return (u8*)address;
}

u8* locate_shared(int warp, u32 address, int size, bool writes) {
    u64 offset = u32(address - SHARED_BASE);
    if (offset + size > shared.size())
        fail("out of bounds: %d bytes at offset %d of %zu shared bytes", size, int(offset), shared.size());
    for (u64 byte = offset; byte < offset + size; byte++) {
        Touches& t = touches[byte];
        if (t.epoch != epoch) t = {epoch, 0, 0};
        // Triton lets several warps write copies of one value. The two runs would show unequal ones.
        if ((writes ? t.readers : t.writers) & ~(1u << warp))
            fail("race: warp %d %s shared byte %lu with no barrier since another warp's %s", warp,
                 writes ? "writes" : "reads", byte, writes ? "read" : "write");
        (writes ? t.writers : t.readers) |= 1u << warp;
    }
    return &shared[offset];
}

// The group to run next: the earliest that can go on, so that diverged lanes meet again.
Warp::Group* next_group(Warp& w) {
    auto& groups = w.groups;
    std::erase_if(groups, [](auto& group) { return !group.lanes; });
    std::sort(groups.begin(), groups.end(), [](auto& a, auto& b) { return a.pc < b.pc; });
    for (size_t k = groups.size(); k-- > 1;)
        if (groups[k].pc == groups[k - 1].pc) {
            groups[k - 1] = {groups[k].pc, groups[k].lanes | groups[k - 1].lanes, false};
            groups.erase(groups.begin() + k);
        }
    for (auto& group : groups)
        if (!group.waits) return &group;
    if (!groups.empty()) fail("deadlock: only some lanes of warp %d get here", w.number);
    return nullptr;
}

// Gives the place of the barrier that the warp stops at, or -1 if it has finished.
int run_to_barrier(Warp& w) {
    while (Warp::Group* group = next_group(w)) {
        do {
            const Instruction& i = launch->code[launch->failed_at = group->pc];
            const Opcode& opcode = opcodes[i.opcode];
            if ((opcode.kind == COLLECTIVE || opcode.kind == BARRIER) && group->lanes != ALL) {
                group->waits = true;
                break;
            }
            u32 lanes = group->lanes;
            if (i.guard >= 0) {
                u32 chosen = 0;
                for (int l = 0; l < LANES; l++) chosen |= u32(w[i.guard][l] != 0) << l;
                lanes &= i.negated ? ~chosen : chosen;
            }
            group->pc++;
            if (!lanes) continue;
            if (opcode.kind == BRANCH || opcode.kind == EXIT) {
                group->lanes &= ~lanes;
                if (opcode.kind == BRANCH) w.groups.push_back({i.offset, lanes, false});
                break;
            }
            if (opcode.kind != PLAIN && lanes != ALL) fail("only some lanes of a warp take part");
            if (opcode.kind == BARRIER) return group->pc;
            opcode.handler(w, i, lanes);
        } while (w.groups.size() == 1);
    }
    return -1;
}

void run_program(std::vector<Warp>& warps, int64_t program, u8 rubbish) {
    std::fill(shared.begin(), shared.end(), rubbish);
    for (Warp& w : warps) {
        w.groups = {{0, ALL, false}};
        int64_t rest = program;
        for (int axis = 0; axis < 3; rest /= launch->grid[axis++])
            std::fill_n(w[CTAID_X + axis], LANES, rest % launch->grid[axis]);
    }
    for (int barrier = 0; barrier >= 0;) {
        epoch++;
        barrier = run_to_barrier(warps[0]);
        for (size_t k = 1; k < warps.size(); k++)
            if (run_to_barrier(warps[k]) != barrier) fail("warps stop at different barriers");
    }
}

void run_grid(bool descending, u8 rubbish) {
    size_t count = launch->register_count;
    register_file.resize(std::max(register_file.size(), count * launch->warps));
    std::memset(register_file.data(), rubbish, count * launch->warps * sizeof(Register));
    std::vector<Warp> warps;
    for (int number = 0; number < launch->warps; number++) {
        Warp& w = warps.emplace_back(Warp{number, &register_file[number * count], {}});
        for (int l = 0; l < LANES; l++) w[TID_X][l] = number * LANES + l, w[LANEID][l] = l;
        for (int k = 0; k < 3; k++) std::fill_n(w[NCTAID_X + k], LANES, launch->grid[k]);
        for (int k = 0; k < launch->literal_count; k++)
            std::fill_n(w[FIRST_LITERAL + k], LANES, launch->literals[k]);
    }
    if (descending) std::reverse(warps.begin(), warps.end());
    int64_t programs = launch->grid[0] * launch->grid[1] * launch->grid[2];
    for (int64_t k = 0; k < programs; k++) run_program(warps, descending ? programs - 1 - k : k, rubbish);
}

void run_twice() {
    run_grid(true, 0x7B);  // a large, finite float
    for (Region& region : regions)
        if (!region.before.empty()) {
            region.first_result.assign((u8*)region.start, (u8*)region.stop);
            std::memcpy((u8*)region.start, region.before.data(), region.before.size());
        }
    run_grid(false, 0xFF);  // NaN
    launch->failed_at = -1;
    for (Region& region : regions) {
        auto& first = region.first_result.empty() ? region.before : region.first_result;
        auto differs = std::mismatch(first.begin(), first.end(), (u8*)region.start).first;
        if (differs != first.end())
            fail("race or uninitialised value: byte %ld of a tensor of %zu bytes differs between two runs",
                 differs - first.begin(), first.size());
    }
}

}  // namespace

void fail(const char* format, ...) {
    char message[sizeof launch->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    throw Fault{message};
}

u8* locate(Space space, Warp& w, u64 address, int size, bool writes) {
    if (address & (size - 1)) fail("misaligned: %d bytes at %#lx", size, address);
    if (space == GLOBAL) return locate_global(address, size, writes);
    if (space == SHARED) return locate_shared(w.number, address, size, writes);
    if (writes || address + size > u64(launch->parameter_bytes)) fail("bad access to a parameter");
    return launch->parameters + address;
}

// The number to put in an `Instruction`, or -1.
extern "C" int find_opcode(const char* name) {
    static const auto table = instruction_set();
    static std::map<std::string, int> numbers;
    if (!table.count(name)) return -1;
    auto [entry, is_new] = numbers.try_emplace(name, opcodes.size());
    if (is_new) opcodes.push_back(table.at(name));
    return entry->second;
}

extern "C" bool run(Launch* given) {
    launch = given;
    approximation = Approximation(launch->approximation);
    shared.assign(launch->shared_bytes, 0);
    touches.assign(launch->shared_bytes, {});
    for (int k = 0; k < launch->region_count; k++)
        regions.push_back({launch->regions[2 * k], launch->regions[2 * k + 1], {}, {}});
    try {
        launch->twice ? run_twice() : run_grid(false, 0xFF);
    } catch (const Fault& fault) {
        std::strcpy(launch->message, fault.message.c_str());
    }
    regions.clear();
    return !launch->message[0];
}
