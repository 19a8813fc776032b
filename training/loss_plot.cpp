#include <heddle/training/loss_plot.h>

#include <algorithm>
#include <cmath>
#include <sstream>

namespace heddle {
namespace {

// Maps values to pixels, with ticks at round numbers.
class Axis {
 public:
  Axis(double low, double high, double least_spacing, double first_pixel, double last_pixel)
      : first_pixel_(first_pixel), last_pixel_(last_pixel) {
    const double rough = std::max({(high - low) / 6, least_spacing, std::abs(high) * 1e-6});
    const double power = std::pow(10, std::floor(std::log10(rough)));
    for (const double factor : {10, 5, 2, 1}) {
      if (factor * power >= rough) spacing_ = factor * power;
    }
    low_ = std::floor(low / spacing_) * spacing_;
    intervals_ = std::max(static_cast<int>(std::ceil((high - low_) / spacing_)), 1);
  }

  [[nodiscard]] double pixel(double value) const {
    return std::lerp(first_pixel_, last_pixel_, (value - low_) / (spacing_ * intervals_));
  }

  [[nodiscard]] std::vector<double> ticks() const {
    std::vector<double> values;
    for (int i = 0; i <= intervals_; ++i) values.push_back(low_ + (i * spacing_));
    return values;
  }

 private:
  double first_pixel_;
  double last_pixel_;
  double spacing_ = 1;
  double low_ = 0;
  int intervals_ = 1;
};

}  // namespace

std::string plot_losses(std::vector<LossPoint> training, std::vector<LossPoint> held_out) {
  for (auto* points : {&training, &held_out}) {
    std::erase_if(*points, [](LossPoint point) { return !std::isfinite(point.loss); });
  }
  std::vector<LossPoint> all = training;
  all.insert(all.end(), held_out.begin(), held_out.end());
  if (all.empty()) all.push_back({0, 0});
  const auto [lowest, highest] = std::ranges::minmax(all, {}, &LossPoint::loss);
  const Axis x(0, static_cast<double>(std::ranges::max(all, {}, &LossPoint::step).step), 1, 60, 700);
  const Axis y(lowest.loss, highest.loss, 1e-4, 350, 40);

  std::ostringstream svg;
  svg.imbue(std::locale::classic());
  svg << "<svg xmlns='http://www.w3.org/2000/svg' width='720' height='400' font-family='sans-serif' font-size='13'>\n"
         "<rect width='720' height='400' fill='white'/>\n<text x='380' y='390' text-anchor='middle'>step</text>\n"
         "<text x='60' y='24' fill='#1f6feb'>training loss</text><text x='170' y='24' fill='#d1510a'>held-out "
         "loss</text>\n";
  for (const double tick : y.ticks()) {
    svg << "<path d='M60 " << y.pixel(tick) << "H700' stroke='#ddd'/><text x='54' y='" << y.pixel(tick) + 4
        << "' text-anchor='end'>" << tick << "</text>\n";
  }
  for (const double tick : x.ticks()) {
    svg << "<text x='" << x.pixel(tick) << "' y='370' text-anchor='middle'>" << tick << "</text>\n";
  }
  svg << "<polyline fill='none' stroke='#1f6feb' points='";
  for (const LossPoint point : training) {
    svg << x.pixel(static_cast<double>(point.step)) << ',' << y.pixel(point.loss) << ' ';
  }
  svg << "'/>\n";
  for (const LossPoint point : held_out) {
    svg << "<circle r='5' fill='#d1510a' cx='" << x.pixel(static_cast<double>(point.step)) << "' cy='"
        << y.pixel(point.loss) << "'/>\n";
  }
  svg << "</svg>\n";
  return svg.str();
}

}  // namespace heddle
