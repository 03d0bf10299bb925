// Runs a CUDA grid on one host thread, with a fibre for each CUDA thread.
//
// A fibre runs until a barrier or a shuffle stops it, so a missing barrier meets the widest skew
// that a GPU could produce. Blocks and threads go in a new order on every launch, and shared memory
// starts as NaNs. A barrier or a shuffle that not all of its threads reach is an error.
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
#include <vector>

Index threadIdx, blockIdx;

namespace {

constexpr unsigned kMaxThreads = 1024, kMaxBlocks = 0x7fffffff, kWarp = 32;
constexpr size_t kMaxShared = 48 << 10, kStack = 64 << 10;

enum class State { kReady, kAtBarrier, kAtShuffle, kDone };

struct Fibre {
  State state;
  unsigned mask;
  int offset;
  uint64_t sent, received;
  jmp_buf resume;  // cheaper than swapcontext, which makes a system call
  std::unique_ptr<char[]> stack;
};

Fibre fibres[kMaxThreads];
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
    for (unsigned thread : order) {
      while (fibres[thread].state == State::kReady && !fault) resume(thread), moved = true;
    }
    if (all_are(State::kAtBarrier)) {
      for (unsigned thread : order) fibres[thread].state = State::kReady;
    } else if (!moved) {
      fault = "a barrier or a shuffle was not reached by all of its threads";
    }
  }
}

}  // namespace

void __syncthreads() { pause_as(State::kAtBarrier); }

uint64_t exchange_bits(unsigned mask, uint64_t bits, int offset) {
  const unsigned own = threadIdx.x % kWarp;
  Fibre *warp = fibres + (threadIdx.x - own), &fibre = warp[own];
  if (!(mask >> own & mask >> (own ^ offset) & 1))
    fault = "a shuffle involves a lane outside its mask";
  fibre.state = State::kAtShuffle, fibre.mask = mask, fibre.offset = offset, fibre.sent = bits;
  for (unsigned rest = mask; rest; rest &= rest - 1) {
    const Fibre& other = warp[__builtin_ctz(rest)];
    if (other.state == State::kAtShuffle && other.mask == mask) continue;
    pause_as(State::kAtShuffle);
    return fibre.received;
  }
  for (unsigned rest = mask; rest; rest &= rest - 1) {  // the last to arrive serves them all
    const int lane = __builtin_ctz(rest);
    warp[lane].received = warp[lane ^ warp[lane].offset].sent;
    warp[lane].state = State::kReady;
  }
  return fibre.received;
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
  if (threads < 1 || threads > kMaxThreads || blocks < 1 || blocks > kMaxBlocks) {
    throw std::runtime_error("emulated CUDA: invalid launch configuration");
  }
  auto shuffled = [](unsigned count) {
    std::vector<unsigned> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), random);
    return order;
  };
  body = &kernel, fault = nullptr;
  const std::vector<unsigned> order = shuffled(threads);
  for (unsigned block : shuffled(blocks)) {
    blockIdx.x = block;
    for (unsigned thread : order) fibres[thread].state = State::kReady;
    run_block(order);
    if (!fault) continue;
    for (Fibre& fibre : fibres) fibre.stack.reset();  // some are stuck inside the kernel
    throw std::runtime_error(std::string("emulated CUDA: ") + fault);
  }
}
