// Fixed shares of work on torch's threads. It has no vector code, so the bindings can use it too.
#pragma once

#include "common/context.h"

namespace disen {

template <class Body>
static void for_workers(Context& context, int workers, const Body& body) {
  if (workers == 1) return body(0);
  context.parallel(
      workers,
      [](const void* closure, int worker) { (*static_cast<const Body*>(closure))(worker); }, &body);
}

// body(first, last, worker) on one fixed, even share of [0, count) each: for per-worker sums.
template <class Body>
static void for_shares(Context& context, int workers, int64_t count, const Body& body) {
  for_workers(context, workers, [&](int worker) {
    body(count * worker / workers, count * (worker + 1) / workers, worker);
  });
}

}  // namespace disen
