#pragma once

// PTX names every accumulator register of a wgmma, so its operands are spelled by macros. `kind` is a constraint.

// clang-format off
#define HEDDLE_8(kind, d, i) \
  kind((d)[i]), kind((d)[(i) + 1]), kind((d)[(i) + 2]), kind((d)[(i) + 3]), \
  kind((d)[(i) + 4]), kind((d)[(i) + 5]), kind((d)[(i) + 6]), kind((d)[(i) + 7])
#define HEDDLE_16(kind, d, i) HEDDLE_8(kind, d, i), HEDDLE_8(kind, d, (i) + 8)
#define HEDDLE_32(kind, d, i) HEDDLE_16(kind, d, i), HEDDLE_16(kind, d, (i) + 16)
#define HEDDLE_FIRST_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define HEDDLE_FIRST_24 HEDDLE_FIRST_16 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define HEDDLE_FIRST_32 HEDDLE_FIRST_24 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define HEDDLE_FIRST_48 HEDDLE_FIRST_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define HEDDLE_FIRST_64 HEDDLE_FIRST_48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define HEDDLE_LAST_64 \
  "%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79," \
  "%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95," \
  "%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111," \
  "%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
// clang-format on
