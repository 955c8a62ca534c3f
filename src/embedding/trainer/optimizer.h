// The optimizers' arithmetic. Each keeps its state so that zeros mean a fresh row.
#pragma once

#include <cmath>
#include <variant>

#include "emberkv/detail/backend/portable.h"
#include "emberkv/embedding_options.h"

namespace emberkv::detail {

enum class Method : uint8_t { kSgd, kAdagrad, kRowwiseAdagrad, kAdam, kFtrl };

/// How many floats of state each element has. A row's state is that many arrays of `dim`.
EMBERKV_SHARED constexpr int slots_of(Method method) {
  if (method == Method::kAdam || method == Method::kFtrl) return 2;
  return method == Method::kAdagrad ? 1 : 0;
}

/// Every optimizer in one form.
struct UpdateRule {
  UpdateRule() = default;
  explicit UpdateRule(const Sgd& o) : lr(o.lr), decay(o.weight_decay) {}
  explicit UpdateRule(const Adagrad& o, Method method = Method::kAdagrad)
      : method(method),
        lr(o.lr),
        decay(o.weight_decay),
        eps(o.eps),
        initial_squares(o.initial_accumulator) {}
  explicit UpdateRule(const RowwiseAdagrad& o) : UpdateRule(o, Method::kRowwiseAdagrad) {}
  explicit UpdateRule(const Adam& o, bool decoupled = false)
      : method(Method::kAdam),
        lr(o.lr),
        decay(decoupled ? 0 : o.weight_decay),
        shrink(decoupled ? o.weight_decay : 0),
        eps(o.eps),
        mean_rate(static_cast<float>(1 - o.beta1)),
        square_rate(static_cast<float>(1 - o.beta2)),
        eps_after_correction(decoupled || o.eps_after_correction) {}
  explicit UpdateRule(const AdamW& o) : UpdateRule(o, true) {}
  explicit UpdateRule(const Ftrl& o)
      : method(Method::kFtrl),
        lr(o.lr),
        eps(o.beta),
        initial_squares(o.initial_accumulator),
        l1(o.l1),
        l2(o.l2) {}

  static UpdateRule of(const Optimizer& optimizer) {
    return std::visit([](const auto& chosen) { return UpdateRule(chosen); }, optimizer);
  }

  size_t state_dim(size_t dim) const {
    return method == Method::kRowwiseAdagrad ? 1 : slots_of(method) * dim;
  }

  /// Steps count from 1.
  EMBERKV_SHARED void begin_step(uint64_t step) {
    const auto weight_so_far = [&](float rate) {
      return -expm1f(static_cast<float>(step) * log1pf(-rate));
    };
    step_size = lr;
    step_eps = eps;
    if (method != Method::kAdam) return;
    const float root_weight = sqrtf(weight_so_far(square_rate));
    step_size *= root_weight / weight_so_far(mean_rate);
    if (eps_after_correction) step_eps *= root_weight;
  }

  EMBERKV_SHARED float decayed(float gradient, float value) const {
    return decay != 0 ? gradient + decay * value : gradient;
  }

  EMBERKV_SHARED float root_of(float squares) const {
    return quick_root(initial_squares + squares) + step_eps;
  }

  /// For the methods that have slots. It takes the decayed gradients of some elements.
  template <int kCount>
  EMBERKV_SHARED void update(const float (&g)[kCount], float (&values)[kCount],
                             float (&first)[kCount], float (&second)[kCount]) const {
    switch (method) {
      case Method::kAdagrad:
        for (int c = 0; c < kCount; ++c) update_by_adagrad(g[c], values[c], first[c]);
        break;
      case Method::kAdam:
        for (int c = 0; c < kCount; ++c) update_by_adam(g[c], values[c], first[c], second[c]);
        break;
      case Method::kFtrl:
        for (int c = 0; c < kCount; ++c) update_by_ftrl(g[c], values[c], first[c], second[c]);
        break;
      case Method::kSgd:
      case Method::kRowwiseAdagrad:
        break;
    }
  }

  EMBERKV_SHARED void update_by_adagrad(float g, float& value, float& squares) const {
    squares += g * g;
    value -= quick_quotient(step_size * g, root_of(squares));
  }

  EMBERKV_SHARED void update_by_adam(float g, float& value, float& mean, float& square) const {
    mean += mean_rate * (g - mean);
    square += square_rate * (g * g - square);
    value -= lr * shrink * value + quick_quotient(step_size * mean, root_of(square));
  }

  EMBERKV_SHARED void update_by_ftrl(float g, float& value, float& squares, float& linear) const {
    const float old_root = root_of(squares);
    const float root = root_of(squares + g * g);
    if (lr == 0 || root == 0) return;  // The formula would divide by zero.
    // The stored term is in units of an earlier rate. A value that it gave says what it is in ours.
    if (linear != 0 && value != 0) linear = -value * (old_root / lr + l2) - copysignf(l1, value);
    squares += g * g;
    linear += g - (root - old_root) / lr * value;
    value = fabsf(linear) <= l1 ? 0 : (copysignf(l1, linear) - linear) / (root / lr + l2);
  }

  Method method = Method::kSgd;
  float lr = 0;
  float decay = 0;   // Of a value, added to its gradient.
  float shrink = 0;  // The same for AdamW, which takes it off the value instead.
  float eps = 0;     // FTRL calls it beta.
  float initial_squares = 0;
  float mean_rate = 0;  // Adam's 1 - beta1, and 1 - beta2.
  float square_rate = 0;
  float l1 = 0;
  float l2 = 0;
  bool eps_after_correction = false;

  // What begin_step() makes of lr and eps.
  float step_size = 0;
  float step_eps = 0;
};

}  // namespace emberkv::detail
