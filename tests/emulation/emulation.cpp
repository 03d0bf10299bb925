// Runs a CUDA grid on one host thread, with a fibre for each CUDA thread.
//
// A warp runs until a barrier stops it, and a fibre until it must meet its warp, so a missing
// barrier meets the widest skew that a GPU could produce. Blocks, warps and lanes go in a new order
// on every launch, and shared memory starts as NaNs. A barrier or a warp's instruction that not all
// of its threads reach is an error.
#include "emulation.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <stdexcept>
#include <utility>
#include <vector>

Index threadIdx, blockIdx;

namespace {

constexpr unsigned kMaxThreads = 1024, kMaxBlocks = 0x7fffffff, kWarp = 32;
constexpr size_t kMaxShared = 48 << 10, kStack = 64 << 10;

enum class State { kReady, kAtBarrier, kAtMeeting, kDone };

struct Fibre {
  State state;
  unsigned mask;
  Serve serve;
  jmp_buf resume;  // cheaper than swapcontext, which makes a system call
  std::unique_ptr<char[]> stack;
};

Fibre fibres[kMaxThreads];
void* brought[kMaxThreads];  // to a meeting
jmp_buf scheduler;
const std::function<void()>* body;
const char* fault;
std::map<const void*, std::vector<char>> shared;

void pause_as(State state) {
  Fibre& fibre = fibres[threadIdx.x];
  fibre.state = state;
  if (!_setjmp(fibre.resume)) _longjmp(scheduler, 1);
}

void fibre_main() {
  for (;;) {
    (*body)();
    pause_as(State::kDone);
  }
}

__attribute__((noinline)) void resume(unsigned thread) {
  threadIdx.x = thread;
  if (_setjmp(scheduler)) return;
  Fibre& fibre = fibres[thread];
  if (fibre.stack) _longjmp(fibre.resume, 1);
  fibre.stack.reset(new char[kStack]);
  static ucontext_t entry;
  getcontext(&entry);
  entry.uc_stack = {fibre.stack.get(), 0, kStack};
  makecontext(&entry, fibre_main, 0);
  setcontext(&entry);
}

void run_block(const std::vector<unsigned>& order) {
  shared.clear();
  auto all_are = [&](State state) {
    return std::all_of(fibres, fibres + order.size(), [=](Fibre& f) { return f.state == state; });
  };
  while (!fault && !all_are(State::kDone)) {
    bool moved = false;
    for (auto warp = order.begin(); warp != order.end(); warp += kWarp) {
      for (bool again = true; std::exchange(again, false);) {
        for (auto thread = warp; thread != warp + kWarp && !fault; ++thread) {
          if (fibres[*thread].state == State::kReady) resume(*thread), again = moved = true;
        }
      }
    }
    if (all_are(State::kAtBarrier)) {
      for (unsigned thread : order) fibres[thread].state = State::kReady;
    } else if (!moved) {
      fault = "a barrier or a warp's instruction was not reached by all of its threads";
    }
  }
}

}  // namespace

void __syncthreads() { pause_as(State::kAtBarrier); }

void meet(unsigned mask, Serve serve, void* own) {
  const unsigned lane = threadIdx.x % kWarp, first = threadIdx.x - lane;
  Fibre *warp = fibres + first, &fibre = warp[lane];
  if (!(mask >> lane & 1)) fault = "a lane is outside its own mask";
  fibre.state = State::kAtMeeting, fibre.mask = mask, fibre.serve = serve;
  brought[threadIdx.x] = own;
  for (unsigned rest = mask; rest; rest &= rest - 1) {
    const Fibre& other = warp[__builtin_ctz(rest)];
    if (other.state != State::kAtMeeting || other.mask != mask || other.serve != serve) {
      return pause_as(State::kAtMeeting);
    }
  }
  serve(brought + first, mask);  // the last to arrive serves them all
  for (unsigned rest = mask; rest; rest &= rest - 1)
    warp[__builtin_ctz(rest)].state = State::kReady;
}

void __syncwarp(unsigned mask) {
  meet(mask, [](void* const*, unsigned) {}, nullptr);
}

unsigned __ballot_sync(unsigned mask, bool vote) {
  unsigned bits = unsigned{vote} << threadIdx.x % kWarp;
  const Serve serve = [](void* const* lanes, unsigned mask) {
    unsigned all = 0;
    const auto of = [&](unsigned rest) {
      return static_cast<unsigned*>(lanes[__builtin_ctz(rest)]);
    };
    for (unsigned rest = mask; rest; rest &= rest - 1) all |= *of(rest);
    for (unsigned rest = mask; rest; rest &= rest - 1) *of(rest) = all;
  };
  meet(mask, serve, &bits);
  return bits;
}

uint32_t shuffle(unsigned mask, uint32_t bits, unsigned source) {
  struct Parcel {
    uint32_t sent, source, received;
  } own{bits, source};
  if (source >= kWarp || !(mask >> source & 1)) {
    fault = "a shuffle reads a lane outside its mask";
    pause_as(State::kAtMeeting);
  }
  const Serve serve = [](void* const* lanes, unsigned mask) {
    for (; mask; mask &= mask - 1) {
      Parcel& parcel = *static_cast<Parcel*>(lanes[__builtin_ctz(mask)]);
      parcel.received = static_cast<Parcel*>(lanes[parcel.source])->sent;
    }
  };
  meet(mask, serve, &own);
  return own.received;
}

void* shared_memory(const void* key, size_t bytes) {
  const auto [place, is_new] = shared.try_emplace(key, bytes, '\xff');
  size_t total = 0;
  for (const auto& entry : shared) total += entry.second.size();
  if (total > kMaxShared) fault = "a block uses more than 48 KB of shared memory";
  return place->second.data();
}

void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel) {
  static std::mutex one_at_a_time;
  static std::mt19937 random;
  const std::lock_guard lock(one_at_a_time);
  if (threads < 1 || threads % kWarp || threads > kMaxThreads || blocks < 1 ||
      blocks > kMaxBlocks) {
    throw std::runtime_error("emulated CUDA: invalid launch configuration");
  }
  auto shuffled = [](unsigned count) {
    std::vector<unsigned> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), random);
    return order;
  };
  body = &kernel, fault = nullptr;
  std::vector<unsigned> order;
  for (unsigned warp : shuffled(threads / kWarp)) {
    for (unsigned lane : shuffled(kWarp)) order.push_back(warp * kWarp + lane);
  }
  for (unsigned block : shuffled(blocks)) {
    blockIdx.x = block;
    for (unsigned thread : order) fibres[thread].state = State::kReady;
    run_block(order);
    if (!fault) continue;
    for (Fibre& fibre : fibres) fibre.stack.reset();  // some are stuck inside the kernel
    throw std::runtime_error(std::string("emulated CUDA: ") + fault);
  }
}
